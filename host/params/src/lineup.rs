//! Which version of an optimizer runs on this server, and which wait behind it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Refusal, Slot, VersionId};

use crate::Sampler;

/// Names a slot's values for as long as swaps carry them over: where it began, and its place there.
pub(crate) type SlotId = (VersionId, usize);

/// What one version of an optimizer stores.
#[derive(Debug)]
pub struct Layout {
    pub version: VersionId,
    pub slots: Vec<Slot>,
    pub(crate) ids: Vec<SlotId>,
    /// The version with which the update count began: the last one that had a fresh slot.
    pub(crate) origin: VersionId,
}

impl Layout {
    fn new(version: VersionId, slots: Vec<Slot>, after: Option<&Self>) -> Arc<Self> {
        let carried = |slot: &Slot| {
            let after = after?;
            Some(after.ids[after.slots.iter().position(|old| old.is_like(slot))?])
        };
        let ids = slots.iter().enumerate();
        let ids = Vec::from_iter(ids.map(|(place, it)| carried(it).unwrap_or((version, place))));
        let origin = after.filter(|_| ids.iter().all(|id| id.0 != version)).map(|it| it.origin);
        Arc::new(Self { version, slots, ids, origin: origin.unwrap_or(version) })
    }
}

/// All threads share it. A thread asks only while it holds a shard, so that a version's slots can
/// be dropped shard by shard once it is no longer known.
#[derive(Debug)]
pub struct Lineup(Mutex<State>);

#[derive(Debug)]
struct State {
    known: BTreeMap<VersionId, Arc<Layout>>,
    /// The last one runs. Each before it takes over if the next has faulted here. Never empty.
    stack: Vec<Arc<Layout>>,
    faults: BTreeMap<VersionId, String>,
    sampler: Option<Arc<Sampler>>,
}

impl State {
    fn layout(&self, version: VersionId) -> Result<Arc<Layout>, Refusal> {
        let unknown = || Refusal::Failed(format!("version {version} was not prepared here"));
        self.known.get(&version).cloned().ok_or_else(unknown)
    }
}

impl Lineup {
    pub fn new(version: VersionId, slots: Vec<Slot>) -> Arc<Self> {
        let first = Layout::new(version, slots, None);
        let (known, stack) = ([(version, first.clone())].into(), vec![first]);
        Arc::new(Self(Mutex::new(State { known, stack, faults: BTreeMap::new(), sampler: None })))
    }

    /// The version that the master knows to run.
    pub fn top(&self) -> Arc<Layout> {
        let stack = &self.0.lock().stack;
        stack[stack.len() - 1].clone()
    }

    pub(crate) fn running(&self) -> (Arc<Layout>, Option<Arc<Sampler>>) {
        let State { stack, faults, sampler, .. } = &*self.0.lock();
        let sound = stack.iter().rfind(|layout| !faults.contains_key(&layout.version));
        (sound.unwrap_or(&stack[0]).clone(), sampler.clone())
    }

    /// Takes a version out of use. False if there is none to take over.
    pub(crate) fn fall_back(&self, version: VersionId, fault: &str) -> bool {
        let state = &mut *self.0.lock();
        let has_another = state.stack[0].version != version;
        if has_another {
            state.faults.entry(version).or_insert_with(|| fault.to_owned());
        }
        has_another
    }

    pub fn faults(&self) -> BTreeMap<VersionId, String> {
        self.0.lock().faults.clone()
    }

    /// Makes a version known, which would go on from the slots of `after`.
    pub fn add(
        &self,
        version: VersionId,
        slots: Vec<Slot>,
        after: VersionId,
    ) -> Result<Arc<Layout>, Refusal> {
        let state = &mut *self.0.lock();
        let layout = Layout::new(version, slots, Some(&*state.layout(after)?));
        Ok(state.known.entry(version).or_insert(layout).clone())
    }

    pub fn switch(&self, stack: &[VersionId]) -> Result<(), Refusal> {
        let state = &mut *self.0.lock();
        let stack: Vec<_> = stack.iter().map(|&it| state.layout(it)).collect::<Result<_, _>>()?;
        if stack.is_empty() {
            return Err(Refusal::Invalid("an optimizer needs a version".into()));
        }
        state.stack = stack;
        Ok(())
    }

    /// Ends the probation of `version`, unless it has faulted. No other takes over from then on.
    pub fn pass(&self, version: VersionId) {
        let State { stack, faults, .. } = &mut *self.0.lock();
        if stack[stack.len() - 1].version == version && !faults.contains_key(&version) {
            stack.drain(..stack.len() - 1);
        }
    }

    /// Forgets the versions that are neither `wanted` nor in use. Returns those that are left.
    pub fn retain(&self, wanted: &[VersionId]) -> Vec<Arc<Layout>> {
        let State { known, stack, faults, .. } = &mut *self.0.lock();
        known.retain(|id, _| wanted.contains(id) || stack.iter().any(|it| it.version == *id));
        faults.retain(|id, _| known.contains_key(id));
        known.values().cloned().collect()
    }

    /// From now on, batches are offered to `sampler`.
    pub fn sample(&self, sampler: Option<Arc<Sampler>>) {
        self.0.lock().sampler = sampler;
    }
}
