//! Reads what a follower lacks of a shard: the rows in its journal, and at first a copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sateen_model::{
    Bulk, ChangedRows, Columns, Distinct, Epoch, Feed, FeedCursor, Parameter, ParameterId, Refusal,
    Revision, ShardChanges,
};
use sateen_rows::ABSENT;

use super::{Change, Shard};
use crate::block::Block;
use crate::budget::{Budget, Reservation};
use crate::journal::Bookmark;
use crate::safeguards::Safeguard;

/// The keys that the journals of all shards hold together, or more in a larger model: a copy
/// costs no more than a journal with a key for each row would.
const JOURNAL_KEYS: usize = 2 << 20;
/// An answer has this much room even on a full server, as a pull has.
const LEAST_ROOM: u64 = 1 << 20;
/// The most that is copied while a shard is locked.
const COPY_BYTES: usize = 1 << 20;
const KEY_BYTES: usize = size_of::<u64>();

/// One request of a follower, while its shards are read.
pub struct Delivery {
    pub(crate) request: Feed,
    /// The bytes that are left of the room.
    room: AtomicU64,
    read: Mutex<Vec<ShardChanges>>,
    _memory: Reservation,
}

/// A request that waits for the shard to come to its revision. It ends with the request.
pub(super) struct Appointment {
    delivery: Weak<Delivery>,
    cursor: Option<FeedCursor>,
    term: Epoch,
}

impl Delivery {
    pub(crate) fn new(request: Feed, budget: &Arc<Budget>) -> Self {
        // The rows are there twice while they are packed.
        let memory = budget.for_followers(request.room.saturating_mul(2));
        let room = (memory.bytes() / 2).max(request.room.min(LEAST_ROOM)).into();
        Self { request, room, read: Mutex::default(), _memory: memory }
    }

    pub fn take(&self) -> Vec<ShardChanges> {
        std::mem::take(&mut self.read.lock())
    }

    /// Whether any shard has yet to come to the revision.
    pub fn is_waiting(self: &Arc<Self>) -> bool {
        Arc::weak_count(self) > 0
    }

    fn room(&self) -> usize {
        self.room.load(Relaxed) as usize
    }

    fn add(&self, rows: ChangedRows, to: &mut Vec<ChangedRows>) {
        let less = |room: u64| Some(room.saturating_sub(rows.bytes() as u64));
        let _ = self.room.fetch_update(Relaxed, Relaxed, less);
        to.push(rows);
    }

    fn wants(&self, parameter: &Parameter) -> bool {
        let chosen = self.request.tables.as_ref().filter(|_| parameter.is_table());
        is_listed(parameter) && chosen.is_none_or(|it| it.binary_search(&parameter.id()).is_ok())
    }
}

fn is_listed(parameter: &Parameter) -> bool {
    parameter.is_of_model() && !parameter.is_candidates()
}

impl Shard {
    fn revision(&self) -> Revision {
        Revision { step: self.step, amendments: self.amendments }
    }

    /// Reads the shard for `delivery`, now or when it has come to the request's revision.
    pub(crate) fn feed(
        &mut self,
        delivery: &Arc<Delivery>,
        cursor: Option<FeedCursor>,
        term: Epoch,
    ) -> Result<(), Refusal> {
        if self.is_torn {
            return Err(Refusal::StaleMap);
        }
        self.appointments.retain(|it| it.delivery.strong_count() > 0);
        if delivery.request.at > Some(self.revision()) {
            self.appointments.push(Appointment {
                delivery: Arc::downgrade(delivery),
                cursor,
                term,
            });
        } else {
            self.deliver(delivery, cursor, term);
        }
        Ok(())
    }

    /// Call it when the shard has come to a new revision.
    pub(super) fn keep_appointments(&mut self) {
        let revision = Some(self.revision());
        self.deliver_where(|delivery| delivery.request.at <= revision);
    }

    /// Reads the shard for the waiting requests that are `due`.
    pub(crate) fn deliver_where(&mut self, is_due: impl Fn(&Delivery) -> bool) {
        for appointment in std::mem::take(&mut self.appointments) {
            match appointment.delivery.upgrade() {
                Some(it) if is_due(&it) => self.deliver(&it, appointment.cursor, appointment.term),
                Some(_) => self.appointments.push(appointment),
                None => {}
            }
        }
    }

    pub(super) fn add_bookmark(&mut self, bookmark: Bookmark) {
        let (shards, budget) = (self.sharding.count(), self.memory.budget());
        let wanted = (JOURNAL_KEYS / shards).max(self.blocks.values().map(Block::keys).sum());
        let most = wanted.min(budget.most_for_journals() as usize / shards / KEY_BYTES);
        if self.changes_out.journal.add_bookmark(bookmark, most, || budget.for_followers(0)) {
            self.changes_out.add(|| Change::Bookmarked(bookmark));
        }
    }

    fn deliver(&mut self, delivery: &Delivery, cursor: Option<FeedCursor>, term: Epoch) {
        let known =
            cursor.and_then(|it| Some((self.changes_out.journal.locate(&it, term)?, it.copy)));
        if self.is_torn || (known.is_none() && delivery.room() == 0) {
            return;
        }
        let end = self.changes_out.journal.end();
        self.add_bookmark(Bookmark { term, offset: end });
        let (from, copy) = known.unwrap_or((end, Some(Default::default())));
        let parameters = self.blocks.values().map(|block| &block.schema.parameter);
        let parameters = (known.is_none() || self.changes_out.journal.has_declared_since(from))
            .then(|| parameters.filter(|it| is_listed(it)).cloned().collect());
        let mut rows = Vec::new();
        let offset = self.read_journal(delivery, from, &mut rows);
        let copy = copy.and_then(|place| self.read_copy(delivery, place, &mut rows));
        let has_all = offset == end || Safeguard::WholeSteps.is_off();
        delivery.read.lock().push(ShardChanges {
            shard: self.id,
            is_reset: known.is_none(),
            cursor: FeedCursor { term, offset, copy },
            revision: (has_all && copy.is_none()).then(|| self.revision()),
            parameters,
            rows,
        });
    }

    /// Reads the rows that have changed from the offset `from` on. Returns how far it has come.
    fn read_journal(&self, delivery: &Delivery, from: u64, to: &mut Vec<ChangedRows>) -> u64 {
        let (journal, room) = (&self.changes_out.journal, delivery.room());
        let wanted = |id| self.blocks.get(&id).filter(|it| delivery.wants(&it.schema.parameter));
        // No key takes more than this, and a dense tensor's are nearly all alike.
        let cost =
            |it: &Block| KEY_BYTES + it.schema.parameter.most_values_of_a_key() * size_of::<f32>();
        let changed = |end: u64| {
            let (mut runs, mut left) = (BTreeMap::<_, Vec<&[u64]>>::new(), (end - from) as usize);
            for (parameter, keys) in journal.since(from) {
                let keys = &keys[..keys.len().min(left)];
                left -= keys.len();
                if keys.is_empty() {
                    break;
                }
                runs.entry(parameter).or_default().push(keys);
            }
            let mut distinct = Distinct::default();
            Vec::from_iter(runs.into_iter().filter_map(|(id, runs)| {
                let block = wanted(id)?;
                distinct.reset(runs.iter().map(|keys| keys.len()).sum());
                runs.iter().for_each(|keys| distinct.extend(keys, drop));
                Some((block, distinct.keys().to_vec()))
            }))
        };
        // The duplicates among all that is lacked may make it fit. Otherwise the oldest part goes.
        let mut end = journal.end();
        let all = ((end - from) as usize <= room / KEY_BYTES).then(|| changed(end));
        let fitting =
            all.filter(|all| all.iter().map(|it| cost(it.0) * it.1.len()).sum::<usize>() <= room);
        let changed = fitting.unwrap_or_else(|| {
            let mut left = room;
            end = from;
            for (parameter, keys) in journal.since(from) {
                let each = wanted(parameter).map_or(0, cost);
                let taken =
                    if each == 0 { keys.len() } else { keys.len().min(left.div_ceil(each)) };
                (end, left) = (end + taken as u64, left.saturating_sub(taken * each));
                if taken < keys.len() {
                    break;
                }
            }
            changed(end)
        });
        changed.into_iter().for_each(|(block, keys)| delivery.add(latest(block, keys), to));
        end
    }

    /// Copies the shard from a place on, while there is room. Returns the place of the rest.
    fn read_copy(
        &mut self,
        delivery: &Delivery,
        (first, place): (ParameterId, u64),
        to: &mut Vec<ChangedRows>,
    ) -> Option<(ParameterId, u64)> {
        let spare = delivery.room().saturating_sub(COPY_BYTES);
        for block in self.blocks.values_mut() {
            let parameter = block.schema.parameter.id();
            let is_due = parameter >= first && delivery.wants(&block.schema.parameter);
            let mut next = is_due.then_some(if parameter == first { place } else { 0 });
            while let Some(from) = next {
                if delivery.room() <= spare {
                    return Some((parameter, from));
                }
                let mut page = block.page(from, Columns::Weights);
                let (keys, weights) =
                    (Bulk(page.keys), Bulk(page.columns.pop().unwrap_or_default()));
                delivery
                    .add(ChangedRows { parameter, keys, weights, removed: Bulk::default() }, to);
                next = page.next;
            }
        }
        None
    }
}

/// The weights that `keys` have now.
fn latest(block: &Block, mut keys: Vec<u64>) -> ChangedRows {
    let (parameter, mut removed) = (&block.schema.parameter, Vec::new());
    let mut places = block.table().map_or_else(|| block.places(&keys), |it| it.find(&keys, 1));
    if places.contains(&ABSENT) {
        let mut each = places.iter();
        removed.extend(keys.extract_if(.., |_| each.next() == Some(&ABSENT)));
        places.retain(|&place| place != ABSENT);
    }
    let mut weights = vec![0.0; parameter.values_of(&keys)];
    match block.table() {
        Some(table) => _ = table.columns[0].gather(&places, &mut weights),
        None => block.pull(&keys, &mut weights),
    }
    let (keys, weights, removed) = (Bulk(keys), Bulk(weights), Bulk(removed));
    ChangedRows { parameter: parameter.id(), keys, weights, removed }
}
