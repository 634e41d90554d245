//! The pulls and pushes of one frame, and the order in which their shards take them.

use std::sync::{Arc, OnceLock};

use sateen_model::{Part, Purpose, Refusal, ShardId, Stamp};

use crate::shard::Held;
use crate::update::BATCH_VALUES;
use crate::{Room, Schema};

/// One parameter's parts in a frame, which are to be read.
pub struct Pull<'a> {
    pub schema: Arc<Schema>,
    /// In sync mode, the step that the trainer is in.
    pub step: u64,
    pub parts: &'a [Part<'a>],
    /// The room for the parts' weights, one after another.
    pub to: &'a mut [f32],
    pub refusal: Option<Refusal>,
}

/// One parameter's parts in a frame, which are checked and have their memory.
pub struct Push<'a> {
    pub(crate) schema: Arc<Schema>,
    pub(crate) stamp: Stamp,
    pub(crate) purpose: &'a Purpose,
    pub(crate) parts: &'a [Part<'a>],
    pub(crate) room: Room,
    /// In sync mode, the one copy that the shards share until their step closes.
    held: OnceLock<Arc<Held>>,
    /// The first refusal by any shard.
    pub(crate) refusal: OnceLock<Refusal>,
}

impl<'a> Push<'a> {
    pub fn new(
        schema: Arc<Schema>,
        (stamp, purpose): (Stamp, &'a Purpose),
        parts: &'a [Part<'a>],
        room: Room,
    ) -> Self {
        Self {
            schema,
            stamp,
            purpose,
            parts,
            room,
            held: OnceLock::new(),
            refusal: OnceLock::new(),
        }
    }

    pub fn parts(&self) -> &[Part<'a>] {
        self.parts
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub fn outcome(&self) -> Result<(), Refusal> {
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn held(&self) -> &Arc<Held> {
        let Self { schema, purpose, parts, room, .. } = self;
        self.held.get_or_init(|| Held::new(schema, purpose.edit(), parts, room.clone()))
    }
}

/// One part of a frame.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) shard: ShardId,
    /// The place of its pull or push, and its own place there.
    pub(crate) section: u32,
    pub(crate) part: u32,
    /// The numbers of keys and of values in the parts before it there, and of its own values.
    pub(crate) first_key: u32,
    pub(crate) first_value: u32,
    pub(crate) values: u32,
}

/// The parts of a frame, by shard and otherwise in their order.
pub struct ByShard(Vec<Place>);

/// The parts for some shards, which are locked together so that they share optimizer calls.
pub struct Group<'a>(pub(crate) &'a [Place]);

impl ByShard {
    pub fn of(pushes: &[Push<'_>]) -> Self {
        Self::new(pushes.iter().map(|push| (&*push.schema, push.parts)))
    }

    pub(crate) fn new<'a>(sections: impl Iterator<Item = (&'a Schema, &'a [Part<'a>])>) -> Self {
        let mut places = Vec::new();
        for ((schema, parts), section) in sections.zip(0..) {
            let (mut first_key, mut first_value) = (0, 0);
            places.extend(parts.iter().zip(0..).map(|(&Part { shard, keys, .. }, part)| {
                let values = schema.parameter.values_of(keys) as u32;
                let place = Place { shard, section, part, first_key, first_value, values };
                first_key += keys.len() as u32;
                first_value = first_value.saturating_add(values);
                place
            }));
        }
        Self(if places.is_sorted_by_key(|place| place.shard) { places } else { sorted(&places) })
    }

    pub fn values(&self) -> usize {
        self.0.iter().map(|place| place.values as usize).sum()
    }

    /// Cuts the parts into groups that fill an optimizer call, of at most `most_shards` shards.
    pub fn groups(&self, most_shards: usize) -> Vec<Group<'_>> {
        let (mut groups, mut rest) = (Vec::new(), &self.0[..]);
        while !rest.is_empty() {
            let (mut parts, mut values) = (0, 0);
            for same in Group(rest).shards().take(most_shards) {
                values += same.iter().map(|place| place.values as usize).sum::<usize>();
                if parts > 0 && values > BATCH_VALUES {
                    break;
                }
                parts += same.len();
            }
            groups.extend(rest.split_off(..parts).map(Group));
        }
        groups
    }

    pub fn all(&self) -> Group<'_> {
        Group(&self.0)
    }
}

/// Sorts by counting, so that the time follows the parts. Their shards must be the job's.
fn sorted(places: &[Place]) -> Vec<Place> {
    let shards = places.iter().map(|place| place.shard.0 as usize + 1).max().unwrap_or(0);
    let (mut starts, mut sorted) = (vec![0; shards + 1], places.to_vec());
    places.iter().for_each(|place| starts[place.shard.0 as usize + 1] += 1);
    (1..shards).for_each(|shard| starts[shard] += starts[shard - 1]);
    for place in places {
        let next = &mut starts[place.shard.0 as usize];
        (sorted[*next], *next) = (*place, *next + 1);
    }
    sorted
}

impl<'a> Group<'a> {
    /// The parts of each shard.
    pub(crate) fn shards(&self) -> impl Iterator<Item = &'a [Place]> + use<'a> {
        self.0.chunk_by(|one, other| one.shard == other.shard)
    }

    /// Each part, with its push.
    pub fn parts<'p>(
        &self,
        pushes: &'p [Push<'p>],
    ) -> impl Iterator<Item = (&'p Push<'p>, Part<'p>)> {
        self.0.iter().map(|place| place.of(pushes))
    }
}

impl Place {
    pub(crate) fn of<'p>(&self, pushes: &'p [Push<'p>]) -> (&'p Push<'p>, Part<'p>) {
        let push = &pushes[self.section as usize];
        (push, push.parts[self.part as usize])
    }
}
