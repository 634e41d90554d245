//! One server's copy of a shard or of the roster, with its log.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use sateen_model::{Append, Extent, Holders, Refusal, ServerId};

use crate::change_buffer::ChangeBuffer;
use crate::log::{Log, Receipt};
use crate::safeguards::Safeguard;
use crate::schema::Schemas;

/// State that can be replicated: a shard or the roster. It writes each change to its buffer.
pub(crate) trait State: Send {
    fn changes_out(&mut self) -> &mut ChangeBuffer;

    /// Applies the changes that another copy wrote to its change buffer.
    fn replay(&mut self, entry: &[u8], schemas: &Schemas) -> Result<(), Refusal>;

    /// Writes all that an empty copy needs in order to follow later changes.
    fn begin_copy(&mut self);

    /// Writes the next piece of the current contents. Returns false once there is no more.
    fn copy_more(&mut self) -> bool;

    /// Empties the state. Returns the old contents, to be dropped once no lock is held.
    fn clear(&mut self) -> Box<dyn Send>;

    fn bytes(&self) -> u64;
}

/// A state and its log. The log has its own lock, which is taken second and held briefly, so a
/// query of the log never waits for an optimizer.
pub(crate) struct Replica<S: ?Sized> {
    pub(crate) log: Mutex<Log>,
    /// The size of the state, as of its last change.
    bytes: AtomicU64,
    pub(crate) state: Mutex<S>,
}

impl<S> Replica<S> {
    pub(crate) fn new(log: Log, state: S) -> Self {
        Self { log: log.into(), bytes: 0.into(), state: state.into() }
    }
}

impl<S: State + ?Sized> Replica<S> {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Refuses unless this copy is the one that serves.
    pub(crate) fn serve<'a>(
        &'a self,
        mut state: MutexGuard<'a, S>,
    ) -> Result<MutexGuard<'a, S>, Refusal> {
        let log = self.log.lock();
        log.is_serving()?.then_some(()).ok_or(Refusal::StaleMap)?;
        state.changes_out().is_kept = log.has_peers();
        Ok(state)
    }

    /// Runs `work`, and logs its changes as one entry, even if it fails.
    pub(crate) fn write<T, E: From<Refusal>>(
        &self,
        work: impl FnOnce(&mut S) -> Result<T, E>,
    ) -> Result<(T, Receipt), E> {
        let state = &mut *self.serve(self.state.lock())?;
        let outcome = work(state);
        let receipt = self.commit(state, false).receipt();
        outcome.map(|value| (value, receipt))
    }

    /// As [`Self::write`], for several replicas, which must be in the order of their shards. Each
    /// call of `work` gets the next few: as many as `is_enough` asks for.
    pub(crate) fn write_all<'a, E: From<Refusal>>(
        replicas: impl IntoIterator<Item = &'a Self>,
        mut is_enough: impl FnMut(&S) -> bool,
        mut work: impl FnMut(&mut [&mut S]) -> Result<(), E>,
    ) -> Result<Vec<Receipt>, E>
    where
        S: 'a,
    {
        let (mut replicas, mut receipts) = (replicas.into_iter().peekable(), Vec::new());
        let mut locked = Vec::new();
        while let Some(replica) = replicas.next() {
            let state = replica.serve(replica.state.lock())?;
            let is_last = is_enough(&state) || replicas.peek().is_none();
            locked.push((replica, state));
            if is_last {
                let outcome = work(&mut Vec::from_iter(locked.iter_mut().map(|it| &mut *it.1)));
                let commit = |(it, mut state): (&Self, MutexGuard<'_, S>)| {
                    it.commit(&mut state, false).receipt()
                };
                receipts.extend(locked.drain(..).map(commit));
                outcome?;
            }
        }
        Ok(receipts)
    }

    fn commit(&self, state: &mut S, is_for_learner: bool) -> MutexGuard<'_, Log> {
        self.bytes.store(state.bytes(), Relaxed);
        let (entry, mut log) = (state.changes_out().take(), self.log.lock());
        if !entry.is_empty() || is_for_learner {
            log.append(&entry, is_for_learner);
        }
        log
    }

    /// Changes the state without logging, which is right only before replication begins.
    pub(crate) fn replace<T>(&self, work: impl FnOnce(&mut S) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = work(state);
        self.bytes.store(state.bytes(), Relaxed);
        outcome
    }

    pub(crate) fn follow(&self, own: ServerId, holders: &Holders) {
        let mut state = self.state.lock();
        let is_void = self.log.lock().follow(own, holders);
        let _old = is_void.then(|| state.clear());
        self.bytes.store(state.bytes(), Relaxed);
        drop(state);
    }

    /// Puts more of the contents in the log, if a learner is ready for it.
    pub(crate) fn copy_to_learner(&self) {
        let state = &mut *self.state.lock();
        let is_first = match &mut *self.log.lock() {
            log if log.is_lesson_due() => log.begin_learner_copy(),
            _ => return,
        };
        state.changes_out().is_kept = true;
        if is_first {
            state.begin_copy();
        }
        let has_more = state.copy_more();
        let mut log = self.commit(state, true);
        if !has_more {
            log.end_lesson();
        }
    }

    pub(crate) fn receive(
        &self,
        from: ServerId,
        append: &Append<&[u8]>,
        schemas: &Schemas,
    ) -> Result<Extent, Refusal> {
        let state = &mut *self.state.lock();
        state.changes_out().is_kept = false;
        let unread = {
            let mut log = self.log.lock();
            if Safeguard::Fencing.is_off() && append.term < log.term() {
                return Ok(Extent { whole: append.end, received: append.end });
            }
            log.receive(from, append)?;
            log.unread(append)
        };
        unread.iter().try_for_each(|entry| state.replay(entry, schemas))?;
        self.bytes.store(state.bytes(), Relaxed);
        Ok(self.log.lock().answer(from, append))
    }
}
