//! Answers the pulls and the refreshes of a frame, straight into its answer.

use std::sync::Arc;

use sateen_model::{ParameterId, Part, Precision, Refusal, ShardId};
use sateen_protocol::{Frame, Intent, Section};
use sateen_storage::{Pull, ShardStore, Touched};

use crate::frames::Outcomes;
use crate::{Host, Server};

/// The most values that one frame pulls, so that the answer fits in a message.
const MAX_PULL_VALUES: usize = 1 << 20;

/// What one section gets in the answer.
struct Share<'a> {
    section: usize,
    precision: Precision,
    /// Of a refresh, the places of the keys that it gets. They come before the values.
    places: &'a [u32],
    bytes: usize,
    /// The values, until they are narrowed to 16 bits.
    wide: Vec<f32>,
}

impl<H: Host> Server<H> {
    pub(crate) fn pull<'a>(
        &self,
        frame: &Frame<'_>,
        answer: impl FnOnce(usize) -> &'a mut [u8],
        outcomes: &mut Outcomes,
    ) -> Result<(), Refusal> {
        let (store, mut total) = (self.store(), 0);
        let mut check = |section: &Section, parts: &[Part<'_>]| {
            let schema = store.schema_of(section.parameter)?;
            parts.iter().try_for_each(|part| schema.check_keys(store.sharding(), part))?;
            let values: usize = parts.iter().map(|it| schema.parameter.values_of(it.keys)).sum();
            if total + values > MAX_PULL_VALUES {
                let limit = format!("a frame can ask for {MAX_PULL_VALUES} values");
                return Err(schema.parameter.invalid(limit));
            }
            total += values;
            Ok((schema, values))
        };
        let changed = Changed::of_refreshes(store, frame);
        let changed = Vec::from_iter(changed.iter().map(|it| (it.parts(), &it.places[..])));
        let (mut pulls, mut shares, mut end) = (Vec::new(), Vec::new(), 0);
        let mut changed = changed.iter().map(|(parts, places)| (&parts[..], *places));
        for (section, (head, parts)) in frame.sections().enumerate() {
            let (step, (parts, places)) = match head.intent {
                Intent::Pull { step } => (step, (parts, &[][..])),
                Intent::Refresh { step } => (step, changed.next().unwrap_or_default()),
                _ => continue,
            };
            outcomes[section] = check(head, parts).map(|(schema, values)| {
                let (precision, start) = (head.precision, end);
                let bytes = size_of_val(places) + values * precision.bytes();
                let wide = vec![0.0; if precision == Precision::Float32 { 0 } else { values }];
                pulls.push(Pull { schema, step, parts, to: &mut [], refusal: None });
                shares.push(Share { section, precision, places, bytes, wide });
                end += bytes.next_multiple_of(size_of::<f32>());
                start as u32..(start + bytes) as u32
            });
        }
        if pulls.is_empty() {
            return Ok(());
        }
        let (mut rest, mut rooms) = (answer(end), Vec::with_capacity(shares.len()));
        for (pull, share) in pulls.iter_mut().zip(&mut shares) {
            let room = rest.split_off_mut(..share.bytes.next_multiple_of(size_of::<f32>()));
            let room = &mut room.unwrap_or_default()[..share.bytes];
            let (places, room) = room.split_at_mut(size_of_val(share.places));
            places.copy_from_slice(bytemuck::cast_slice(share.places));
            let mut narrow = None;
            if !share.wide.is_empty() {
                (pull.to, narrow) = (&mut share.wide, Some((share.precision, room)));
            } else if !room.is_empty() {
                pull.to = bytemuck::cast_slice_mut(room);
            }
            rooms.push((share.section, narrow));
        }
        store.pull(&mut pulls)?;
        for (Pull { to, refusal, .. }, (section, narrow)) in pulls.into_iter().zip(rooms) {
            narrow.into_iter().for_each(|(precision, room)| precision.encode_into(to, room));
            refusal.into_iter().for_each(|refusal| outcomes[section] = Err(refusal));
        }
        Ok(())
    }
}

/// Those keys of a refresh that may have changed.
struct Changed {
    keys: Vec<u64>,
    /// Their places among all keys of the section.
    places: Vec<u32>,
    /// The shard and the number of keys of each part that has any.
    sizes: Vec<(ShardId, usize)>,
}

impl Changed {
    fn of_refreshes(store: &ShardStore, frame: &Frame<'_>) -> Vec<Self> {
        // For each shard, the step that was asked for and the answer, so that it is locked once.
        let (mut known, mut all) = (Vec::<Option<(u64, Option<Arc<Touched>>)>>::new(), Vec::new());
        for (section, parts) in frame.sections() {
            let Intent::Refresh { step } = section.intent else { continue };
            known.resize(store.sharding().count(), None);
            let most = parts.iter().map(|part| part.keys.len()).sum();
            let (keys, places) = (Vec::with_capacity(most), Vec::with_capacity(most));
            let (mut changed, mut first) = (Self { keys, places, sizes: Vec::new() }, 0);
            for part in parts {
                let touched = known.get_mut(part.shard.0 as usize).and_then(|known| {
                    known.take_if(|(own, _)| *own != step);
                    known
                        .get_or_insert_with(|| (step, store.touched(part.shard, step)))
                        .1
                        .as_deref()
                });
                changed.add(section.parameter.id, part, first, touched);
                first += part.keys.len() as u32;
            }
            all.push(changed);
        }
        all
    }

    fn add(&mut self, id: ParameterId, part: &Part<'_>, first: u32, touched: Option<&Touched>) {
        let (start, mut end) = (self.keys.len(), self.keys.len());
        self.keys.resize(start + part.keys.len(), 0);
        self.places.resize(start + part.keys.len(), 0);
        // A branch on each key would be mispredicted about half of the time.
        for (&key, place) in part.keys.iter().zip(first..) {
            (self.keys[end], self.places[end]) = (key, place);
            end += usize::from(touched.is_none_or(|it| it.has(id, key)));
        }
        self.keys.truncate(end);
        self.places.truncate(end);
        self.sizes.extend((end > start).then_some((part.shard, end - start)));
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let mut rest = &self.keys[..];
        let part = |&(shard, count): &(ShardId, usize)| Part {
            shard,
            keys: rest.split_off(..count).unwrap_or_default(),
            ..Part::default()
        };
        self.sizes.iter().map(part).collect()
    }
}
