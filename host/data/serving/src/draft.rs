//! Gathers the changes that shards report, out of sight, until they make up a whole step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use sateen_model::{Dtype, Parameter, ParameterId, Revision, ShardId, Sharding};

use crate::rows::{Overlay, Rows};
use crate::table::{Pending, Table};
use crate::{Snapshot, TableView, Tensor};

/// What is kept of a model.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// The tables to keep, or `None` for all.
    pub tables: Option<BTreeSet<ParameterId>>,
    /// The type of all rows, or `None` for the one that each table has in the job.
    pub dtype: Option<Dtype>,
}

pub struct Draft {
    pub(crate) choice: Choice,
    /// The job's sharding and seed.
    origin: Option<(Sharding, u64)>,
    /// While a parameter is dropped and made anew, shards can differ on what its name means.
    entries: BTreeMap<ParameterId, Vec<Entry>>,
    /// The snapshots that have been published and may be in use, and the number of all so far.
    published: Vec<Weak<Snapshot>>,
    count: u64,
    has_changed: bool,
}

struct Entry {
    parameter: Arc<Parameter>,
    /// The shards that have the parameter.
    shards: BTreeSet<ShardId>,
    values: Values,
}

enum Values {
    Table(Arc<Table>, BTreeMap<ShardId, Pending>),
    /// A dense tensor is copied whole when any of its slices changes.
    Dense {
        shown: Option<Tensor>,
        next: Option<Vec<f32>>,
        slices: BTreeSet<u64>,
    },
    LeftOut,
}

impl Entry {
    fn clear(&mut self, shard: ShardId, sharding: Sharding) {
        match &mut self.values {
            Values::Table(table, pending) => {
                pending.insert(shard, Pending::Replaced(Rows::new(table.row_bytes())));
            }
            Values::Dense { slices, .. } => {
                slices.retain(|&key| sharding.of_key(&self.parameter, key) != shard);
            }
            Values::LeftOut => {}
        }
    }
}

impl Draft {
    pub fn new(choice: Choice) -> Self {
        let (entries, published) = Default::default();
        Self { choice, origin: None, entries, published, count: 0, has_changed: true }
    }

    /// Call it before the changes of another run or checkpoint.
    pub(crate) fn begin(&mut self, sharding: Sharding, seed: u64) {
        let before = self.origin.replace((sharding, seed));
        self.has_changed |= before != self.origin;
        if before.is_some_and(|(old, _)| old != sharding) {
            self.entries.clear();
        }
    }

    /// Forgets a shard's rows. All that it has must follow, and then [`Self::end_copy`].
    pub(crate) fn begin_copy(&mut self, shard: ShardId) {
        let Some((sharding, _)) = self.origin else { return };
        let entries = self.entries.values_mut().flatten().filter(|it| it.shards.contains(&shard));
        entries.for_each(|entry| entry.clear(shard, sharding));
        self.has_changed = true;
    }

    /// Keeps of a copy only what differs from the rows that are shown. After a rewind that is
    /// little, and the process then never holds the model twice.
    pub(crate) fn end_copy(&mut self, shard: ShardId) {
        for entry in self.entries.values_mut().flatten() {
            if let Values::Table(table, pending) = &mut entry.values
                && let Some(Pending::Replaced(rows)) = pending.get(&shard)
                && let Some(overlay) = table.difference(shard, rows)
            {
                pending.insert(shard, Pending::Changed(overlay));
            }
        }
    }

    /// Says which parameters a shard has.
    pub(crate) fn list<'a>(&mut self, shard: ShardId, listed: impl Iterator<Item = &'a Parameter>) {
        let Some((sharding, _)) = self.origin else { return };
        let listed = BTreeMap::from_iter(listed.map(|it| (it.id(), it)));
        for (id, entries) in &mut self.entries {
            for entry in entries.iter_mut().filter(|it| listed.get(id) != Some(&&*it.parameter)) {
                if entry.shards.remove(&shard) {
                    entry.clear(shard, sharding);
                }
            }
        }
        for (id, parameter) in listed {
            let entries = self.entries.entry(id).or_default();
            if !entries.iter().any(|it| *it.parameter == *parameter) {
                entries.push(self.choice.entry_for(parameter, sharding));
            }
            let own = entries.iter_mut().filter(|it| *it.parameter == *parameter);
            own.for_each(|entry| _ = entry.shards.insert(shard));
        }
        self.has_changed = true;
    }

    /// Gives distinct `keys` their weights, and removes the rows of others.
    pub(crate) fn change(
        &mut self,
        (shard, id): (ShardId, ParameterId),
        (keys, weights): (&[u64], &[f32]),
        removed: &[u64],
    ) {
        let mut entries = self.entries.get_mut(&id).into_iter().flatten();
        let Some(Entry { parameter, values, .. }) = entries.find(|it| it.shards.contains(&shard))
        else {
            return;
        };
        self.has_changed |= !(keys.is_empty() && removed.is_empty());
        match values {
            Values::Table(table, pending) => {
                let new = || Pending::Changed(Overlay::new(table.row_bytes()));
                let rows = match pending.entry(shard).or_insert_with(new) {
                    Pending::Replaced(rows) => rows,
                    Pending::Changed(Overlay { rows, absent }) => {
                        if !absent.is_empty() {
                            keys.iter().for_each(|key| _ = absent.remove(key));
                        }
                        absent.extend(removed);
                        rows
                    }
                };
                let (dtype, width) = (table.dtype, parameter.width());
                rows.remove(removed);
                rows.put(keys, |place, to| dtype.encode(&weights[place * width..][..width], to));
            }
            Values::Dense { shown, next, slices } => {
                let mut rest = weights;
                for &key in keys {
                    let old = || shown.as_ref().map(|it| it.values.to_vec());
                    let all = next.get_or_insert_with(|| {
                        old().unwrap_or_else(|| vec![0.0; parameter.dense_len()])
                    });
                    let (to, slice);
                    to = &mut all[parameter.slice(key)];
                    (slice, rest) = rest.split_at(to.len());
                    to.copy_from_slice(slice);
                    slices.insert(key);
                }
            }
            Values::LeftOut => {}
        }
    }

    /// Shows all that has been gathered. If that is nothing, it gives the last snapshot again.
    pub(crate) fn publish(&mut self, revision: Revision) -> Arc<Snapshot> {
        let has_changed = std::mem::take(&mut self.has_changed);
        let last = self.published.last().and_then(Weak::upgrade);
        if let Some(last) = last.filter(|it| !has_changed && it.revision == revision) {
            return last;
        }
        self.published.retain(|it| it.strong_count() > 0);
        self.count += 1;
        let in_use = Vec::from_iter(self.published.iter().filter_map(Weak::upgrade));
        let mut snapshot = Snapshot { revision, ..Snapshot::default() };
        self.entries.values_mut().for_each(|all| all.retain(|it| !it.shards.is_empty()));
        self.entries.retain(|_, all| !all.is_empty());
        for (&id, entries) in &mut self.entries {
            let newest = entries.iter_mut().max_by_key(|it| it.parameter.generation());
            let Some(Entry { parameter, values, .. }) = newest else { continue };
            match values {
                Values::Table(table, pending) => {
                    let views = in_use.iter().filter_map(|it| it.tables.get(&id));
                    let views = Vec::from_iter(views.filter(|it| Arc::ptr_eq(&it.table, table)));
                    for (shard, pending) in std::mem::take(pending) {
                        if !matches!(&pending, Pending::Changed(it) if it.is_empty()) {
                            table.apply(shard, pending, &views);
                        }
                    }
                    let seed = self.origin.map_or(0, |(_, seed)| seed);
                    snapshot.tables.insert(id, TableView::new(table, seed));
                }
                // A tensor that is still getting its initial values does not exist yet.
                Values::Dense { slices, .. } if slices.len() as u64 != parameter.slices() => {}
                Values::Dense { shown, next, .. } => {
                    let (parameter, version) = (parameter.clone(), self.count);
                    let new =
                        next.take().map(|it| Tensor { parameter, values: it.into(), version });
                    *shown = new.or(shown.take());
                    snapshot.tensors.extend(shown.clone().map(|tensor| (id, tensor)));
                }
                Values::LeftOut => snapshot.left_out.push(parameter.clone()),
            }
        }
        let snapshot = Arc::new(snapshot);
        self.published.push(Arc::downgrade(&snapshot));
        snapshot
    }
}

impl Choice {
    fn entry_for(&self, parameter: &Parameter, sharding: Sharding) -> Entry {
        let parameter = Arc::new(parameter.clone());
        let values = if !parameter.is_table() {
            Values::Dense { shown: None, next: None, slices: BTreeSet::new() }
        } else if self.tables.as_ref().is_none_or(|it| it.contains(&parameter.id())) {
            let dtype = self.dtype.unwrap_or(parameter.storage().dtype.into());
            Values::Table(Table::new(parameter.clone(), dtype, sharding).into(), BTreeMap::new())
        } else {
            Values::LeftOut
        };
        Entry { parameter, shards: BTreeSet::new(), values }
    }
}

#[cfg(test)]
mod tests {
    use sateen_model::{Init, Kind};

    use super::*;

    fn contents(snapshot: &Snapshot, ids: &[u64]) -> BTreeMap<u64, f32> {
        let (table, mut rows) = (snapshot.table("t").unwrap(), vec![0.0; ids.len()]);
        table.pull(ids, &mut rows);
        let all = ids.iter().copied().zip(rows).zip(table.contains(ids));
        let stored = BTreeMap::from_iter(all.filter(|it| it.1).map(|it| it.0));
        let mut listed = Vec::from_iter((0..).map_while(|it| table.ids(ShardId(it))).flatten());
        listed.sort_unstable();
        assert!(listed.iter().eq(stored.keys()) && table.rows() == listed.len());
        stored
    }

    #[test]
    fn every_snapshot_stays_as_it_was_through_changes_removals_and_new_copies() {
        let table = Parameter::new("t", "o", Kind::Table { dim: 1, init: Init::Zeros }).unwrap();
        let (sharding, ids) = (Sharding::new(3).unwrap(), Vec::from_iter(0..60));
        let (mut random, mut draft) = (fastrand::Rng::with_seed(1), Draft::new(Choice::default()));
        let (mut model, mut held) = (BTreeMap::<u64, f32>::new(), Vec::new());
        draft.begin(sharding, 0);
        sharding.shards().for_each(|shard| draft.list(shard, [&table].into_iter()));
        for step in 0..2000 {
            for _ in 0..random.usize(..40) {
                let (id, value) = (random.u64(..60), random.f32());
                let at = (sharding.of_row(id), table.id());
                if random.u8(..3) == 0 {
                    model.remove(&id);
                    draft.change(at, (&[], &[]), &[id]);
                } else {
                    model.insert(id, value);
                    draft.change(at, (&[id], &[value]), &[]);
                }
                if random.u8(..30) == 0 {
                    draft.begin_copy(at.0);
                    for (&id, &value) in model.iter().filter(|it| sharding.of_row(*it.0) == at.0) {
                        draft.change(at, (&[id], &[value]), &[]);
                    }
                    draft.end_copy(at.0);
                }
            }
            held.push((draft.publish(Revision { step, amendments: 0 }), model.clone()));
            held.iter().for_each(|(snapshot, then)| assert_eq!(contents(snapshot, &ids), *then));
            held.retain(|_| random.u8(..5) > 0);
        }
    }
}
