//! Which version of an optimizer runs on this server, and which wait behind it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use sateen_model::{Layout, Refusal, SlotId, VersionId};

use crate::Sampler;

/// The loaded versions of one optimizer, shared by all threads. A thread asks only while it holds a
/// shard's lock, so that a forgotten version's slots can be dropped shard by shard.
#[derive(Debug)]
pub struct LoadedVersions(
    Mutex<State>,
    /// The number of the switch that made the stack. It changes only under the lock.
    AtomicU64,
);

#[derive(Debug)]
struct State {
    known: BTreeMap<VersionId, Arc<Layout>>,
    /// The last version runs, and each earlier one takes over if the next faults here. Never empty.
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

impl LoadedVersions {
    pub fn new(first: Layout) -> Arc<Self> {
        let first = Arc::new(first);
        let (known, stack) = ([(first.version, first.clone())].into(), vec![first]);
        let state = State { known, stack, faults: BTreeMap::new(), sampler: None };
        Arc::new(Self(state.into(), 0.into()))
    }

    pub(crate) fn layout(&self, version: VersionId) -> Result<Arc<Layout>, Refusal> {
        self.0.lock().layout(version)
    }

    /// The version that the master believes is running, even if it has faulted here.
    pub fn top(&self) -> Arc<Layout> {
        let stack = &self.0.lock().stack;
        stack[stack.len() - 1].clone()
    }

    /// The number of the last switch.
    pub(crate) fn switches(&self) -> u64 {
        self.1.load(SeqCst)
    }

    /// Whether any version that is known here has this slot.
    pub(crate) fn has_slot(&self, id: &SlotId) -> bool {
        self.0.lock().known.values().any(|layout| layout.ids.contains(id))
    }

    /// The number of slot values that all known versions together keep for a row of `width`.
    pub(crate) fn slot_values(&self, width: usize) -> usize {
        let known = &self.0.lock().known;
        if let (1, Some(only)) = (known.len(), known.values().next()) {
            return only.slots.iter().map(|slot| slot.width(width)).sum();
        }
        let slots = known.values().flat_map(|layout| layout.ids.iter().zip(&layout.slots));
        BTreeMap::from_iter(slots).values().map(|slot| slot.width(width)).sum()
    }

    /// Visits the version that runs, and those that can take over.
    pub(crate) fn each(&self, visit: impl FnMut(&Arc<Layout>)) {
        self.0.lock().stack.iter().for_each(visit);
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

    pub(crate) fn faults(&self) -> BTreeMap<VersionId, String> {
        self.0.lock().faults.clone()
    }

    pub(crate) fn add(&self, layout: Layout) -> Arc<Layout> {
        self.0.lock().known.entry(layout.version).or_insert(layout.into()).clone()
    }

    /// Makes `stack` the running versions, unless switch `number` or a later one was made.
    pub(crate) fn switch(&self, number: u64, stack: &[VersionId]) -> Result<(), Refusal> {
        let state = &mut *self.0.lock();
        if number <= self.switches() {
            return Ok(());
        }
        let stack: Vec<_> = stack.iter().map(|&it| state.layout(it)).collect::<Result<_, _>>()?;
        if stack.is_empty() {
            return Err(Refusal::Invalid("an optimizer needs a version".into()));
        }
        state.stack = stack;
        self.1.store(number, SeqCst);
        Ok(())
    }

    /// Ends the probation of `version` by dropping its fallbacks, unless it has faulted.
    pub(crate) fn pass(&self, version: VersionId) {
        let State { stack, faults, .. } = &mut *self.0.lock();
        if stack[stack.len() - 1].version == version && !faults.contains_key(&version) {
            stack.drain(..stack.len() - 1);
        }
    }

    /// Forgets the versions that are neither `wanted` nor in use. Returns those that are left.
    pub(crate) fn retain(&self, wanted: &[VersionId]) -> Vec<Arc<Layout>> {
        let State { known, stack, faults, .. } = &mut *self.0.lock();
        known.retain(|id, _| wanted.contains(id) || stack.iter().any(|it| it.version == *id));
        faults.retain(|id, _| known.contains_key(id));
        known.values().cloned().collect()
    }

    /// Sets the sampler to which batches are offered, or stops sampling.
    pub fn sample(&self, sampler: Option<Arc<Sampler>>) {
        self.0.lock().sampler = sampler;
    }
}
