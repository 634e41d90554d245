//! The latest shard map that a process has seen, shared by its threads.

use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Epoch, Refusal, ServerId, ShardMap};
use tokio::sync::Notify;

use crate::until;

pub struct Maps {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// The latest map, or why there is none.
    map: Result<Arc<ShardMap>, Refusal>,
    /// How often all calls were ended.
    abandoned: u64,
}

impl Maps {
    /// Calls are refused with `why` until a map is offered.
    pub fn new(why: Refusal) -> Arc<Self> {
        Arc::new(Self {
            state: State { map: Err(why), abandoned: 0 }.into(),
            changed: Notify::new(),
        })
    }

    pub fn map(&self) -> Result<Arc<ShardMap>, Refusal> {
        self.state.lock().map.clone()
    }

    /// Installs `map` if it is the newest.
    pub fn offer(&self, map: impl Into<Arc<ShardMap>>) {
        let (map, mut state) = (map.into(), self.state.lock());
        if !state.map.as_ref().is_ok_and(|own| own.epoch() >= map.epoch()) {
            state.map = Ok(map);
            drop(state);
            self.changed.notify_waiters();
        }
    }

    /// Ends every call, and refuses with `why` until a map is offered.
    pub fn abandon(&self, why: Refusal) {
        let mut state = self.state.lock();
        (state.map, state.abandoned) = (Err(why), state.abandoned + 1);
        drop(state);
        self.changed.notify_waiters();
    }

    /// Waits for a map that is later than `epoch`, even while there is none.
    pub async fn later_than(&self, epoch: Epoch) -> Arc<ShardMap> {
        until(&self.changed, || self.map().ok().filter(|map| map.epoch() > epoch)).await
    }

    /// Waits until `used` is not the map any more.
    pub(crate) async fn replaced(&self, used: &ShardMap) {
        let is_same = || self.map().is_ok_and(|map| map.epoch() == used.epoch());
        until(&self.changed, || (!is_same()).then_some(())).await;
    }

    /// Returns when `server` has left the map, or all calls are abandoned after this one began.
    pub(crate) fn gone(&self, server: ServerId) -> impl Future<Output = ()> {
        let before = self.state.lock().abandoned;
        until(&self.changed, move || {
            let State { map, abandoned } = &*self.state.lock();
            let stays = map.as_ref().is_ok_and(|map| map.addresses().contains_key(&server));
            (!stays || *abandoned != before).then_some(())
        })
    }
}
