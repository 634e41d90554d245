//! Drives the barrier: has the shards apply each step that closes, and wakes those who wait.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sateen_model::{ParameterId, Refusal};
use sateen_params::{Barrier, Closing, Schema};
use tokio::sync::Notify;
use tokio::task::spawn_local;

use crate::shards::Shards;

/// The model that a server holds, and how far its training has come.
pub(crate) struct Steps {
    pub(crate) shards: Shards,
    pub(crate) schemas: RefCell<BTreeMap<ParameterId, Arc<Schema>>>,
    barrier: RefCell<Barrier>,
    /// Any change to the barrier.
    pub(crate) changed: Notify,
    /// Only a change of the job's step. Were trainers woken by each other's `end`, a step would
    /// cost the square of their number.
    stepped: Notify,
}

impl Steps {
    pub(crate) fn new(shards: Shards, barrier: Barrier) -> Rc<Self> {
        let (changed, stepped) = (Notify::new(), Notify::new());
        Rc::new(Self {
            shards,
            schemas: RefCell::default(),
            barrier: barrier.into(),
            changed,
            stepped,
        })
    }

    pub(crate) fn schema(&self, id: ParameterId) -> Result<Arc<Schema>, Refusal> {
        let unknown = || Refusal::Invalid(format!("no parameter with the id {id} was declared"));
        self.schemas.borrow().get(&id).cloned().ok_or_else(unknown)
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&Barrier) -> T) -> T {
        read(&self.barrier.borrow())
    }

    /// Changes the barrier, and acts on what follows from that.
    pub(crate) fn change<T>(self: &Rc<Self>, change: impl FnOnce(&mut Barrier) -> T) -> T {
        let barrier = &mut *self.barrier.borrow_mut();
        let before = (barrier.step(), barrier.is_over());
        let result = change(barrier);
        if (barrier.step(), barrier.is_over()) != before {
            self.stepped.notify_waiters();
        }
        self.changed.notify_waiters();
        if let Some(closing) = barrier.close() {
            // On a task of its own, so that the step does not depend on any caller staying.
            spawn_local(self.clone().apply(closing));
        }
        result
    }

    async fn apply(self: Rc<Self>, closing: Closing) {
        let pushed = closing.pushed.iter().filter_map(|&id| self.schema(id).ok()).collect();
        tracing::debug!("applying step {} from {} trainers", closing.step, closing.trainers.len());
        // A failure is an optimizer's fault, which every waiter learns from the shards.
        if self.shards.close(closing, pushed).await.is_ok() {
            self.change(Barrier::applied);
        }
    }

    /// Waits for a condition on the job's step. The caller's own time limit bounds the wait.
    pub(crate) async fn until(&self, reached: impl Fn(&Barrier) -> bool) -> Result<(), Refusal> {
        loop {
            let stepped = self.stepped.notified();
            self.shards.check_health()?;
            if self.read(&reached) {
                return Ok(());
            }
            tokio::select! {
                () = stepped => {}
                _ = self.shards.fault() => {}
            }
        }
    }
}
