//! Versions of an optimizer that adds up its gradients, and writes into each row how it got there.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sateen_fleet::PROBATION_STEPS;
use sateen_model::{ActivePlugin, Batch, Optimizer, Slot, SlotShape, Updated};
use sateen_storage::Loaded;

use crate::job::{OPTIMIZERS, Row};
use crate::runtime::{one_in, random};

/// The tags of the versions whose probation has ended on one server. A fault would rightly end
/// the job there, so they have none.
pub(crate) type Proved = Arc<Mutex<BTreeSet<usize>>>;

/// A job's versions are known by their tags, which count from 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Plugin {
    pub(crate) optimizer: &'static str,
    /// Besides the slot that all carry over, and before it.
    has_own_slot: bool,
    /// As a candidate, it fails to load on one server in so many.
    pub(crate) unfit_odds: u64,
    pub(crate) faults_from: Option<u64>,
}

impl Plugin {
    /// A candidate, as the job is at `step`. Some fault just as their probation ends.
    pub(crate) fn pick(step: u64) -> Self {
        let wait = random(0..8) + if one_in(3) { PROBATION_STEPS } else { 0 };
        Self {
            optimizer: OPTIMIZERS[usize::from(one_in(4))],
            has_own_slot: one_in(2),
            unfit_odds: if one_in(6) { random(1..4) } else { 0 },
            faults_from: one_in(2).then_some(step + wait),
        }
    }

    pub(crate) fn load(self, tag: usize, proved: &Proved, instances: usize) -> Loaded {
        let slot = |name, shape| Slot { name, shape, initial: 0.0 };
        let own = self.has_own_slot.then(|| slot(format!("own-{tag}"), SlotShape::Element));
        let slots = own.into_iter().chain([slot("updates".into(), SlotShape::Row)]).collect();
        let instance =
            || Counting { plugin: self, tag, proved: proved.clone(), columns: Vec::new() };
        (slots, (0..instances).map(|_| Box::new(instance()) as _).collect())
    }
}

pub(crate) fn named(tag: usize) -> ActivePlugin {
    ActivePlugin { plugin: tag.to_string(), ..Default::default() }
}

pub(crate) fn tag_of(active: &ActivePlugin) -> usize {
    active.plugin.parse().expect("a plugin is named by its tag")
}

struct Counting {
    plugin: Plugin,
    tag: usize,
    proved: Proved,
    columns: Vec<Vec<f32>>,
}

impl Optimizer for Counting {
    fn update(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, String> {
        if self.plugin.faults_from.is_some_and(|step| batch.step >= step)
            && !self.proved.lock().contains(&self.tag)
            && one_in(3)
        {
            return Err("a planned fault".into());
        }
        batch.columns.clone_into(&mut self.columns);
        let [weights, own @ .., updates] = &mut self.columns[..] else {
            return Err("no slot".into());
        };
        let rows = weights.chunks_mut(batch.width).zip(batch.gradients.chunks(batch.width));
        own.iter_mut().flatten().for_each(|count| *count += 1.0);
        let mut own = own.iter().flatten().step_by(batch.width);
        for ((row, gradient), updates) in rows.zip(updates) {
            *updates += 1.0;
            let (tag, own) = (self.tag as f32, own.next().copied().unwrap_or(0.0));
            let new: Row = [row[0] + gradient[0], tag, batch.updates as f32, *updates, own];
            row.copy_from_slice(&new[..batch.width]);
        }
        Ok(Updated { columns: &mut self.columns, left_out: 0 })
    }
}
