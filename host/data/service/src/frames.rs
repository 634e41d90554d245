//! Serves frames, where they have arrived. Each section has an outcome of its own, but a stale map
//! or a failure of the server refuses the whole frame.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sateen_model::{Mode, Part, Precision, PushId, Refusal, Request, ShardId};
use sateen_protocol::{Answered, Frame, Intent, Section};
use sateen_storage::{ByShard, Group, Pull, Push, Receipt, Room, Schema};

use crate::saves::SaveWait;
use crate::{Host, Milestone, Server};

/// The most values that one frame pulls, so that the answer fits in a message.
const MAX_PULL_VALUES: usize = 1 << 20;
/// A reservation expires after this time. A push follows it at once, unless its trainer has died.
const RESERVATION_LIMIT: Duration = Duration::from_secs(10);

type Outcomes = [Result<Range<u32>, Refusal>];

impl<H: Host> Server<H> {
    /// `answer` makes room in the answer for a number of bytes, aligned for values.
    pub async fn take<'a>(
        self: &Rc<Self>,
        frame: &Frame<'_>,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<Answered, Refusal> {
        self.owning(self.shards_of(frame)).await?;
        let mut outcomes = vec![Ok(0..0); frame.head.sections.len()];
        self.pull(frame, answer, &mut outcomes)?;
        if frame.head.sections.iter().any(|it| !matches!(it.intent, Intent::Pull { .. })) {
            let receipts = self.change(frame, &mut outcomes).await?;
            self.safe(receipts).await?;
        }
        for refusal in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
            self.tell_if_full(refusal);
        }
        if outcomes.contains(&Err(Refusal::StaleMap)) {
            return Err(Refusal::StaleMap);
        }
        // Whatever keeps the roster from replying here, the trainer hears when it asks again.
        let reply = match frame.head.end.clone().filter(|_| outcomes.iter().all(Result::is_ok)) {
            Some((trainer, progress)) => self.ask_once(&Request::End(trainer, progress)).await,
            None => None,
        };
        let (allowance, threads) = (self.store().max_unreserved_bytes(), self.shared.workers.len());
        Ok(Answered { outcomes, allowance, threads: threads as u32, reply })
    }

    /// The shards that must be served, without repeats. A reservation can be released anywhere.
    fn shards_of(&self, frame: &Frame<'_>) -> Vec<ShardId> {
        let mut is_met = vec![false; self.store().sharding().count()];
        let sections = frame.sections().filter(|(it, _)| !matches!(it.intent, Intent::Release(_)));
        let shards = sections.flat_map(|(_, parts)| parts).map(|part| part.shard);
        let is_new = |shard: &ShardId| {
            is_met.get_mut(shard.0 as usize).is_none_or(|is_met| !std::mem::replace(is_met, true))
        };
        shards.filter(is_new).collect()
    }

    fn pull<'a>(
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
        // For each pull that has passed: its section's place, and its values if they are narrowed.
        let (mut pulls, mut places, mut end) = (Vec::new(), Vec::new(), 0);
        for (place, (section, parts)) in frame.sections().enumerate() {
            let Intent::Pull { step } = section.intent else { continue };
            outcomes[place] = check(section, parts).map(|(schema, values)| {
                let bytes = end..end + values * section.precision.bytes();
                let is_narrow = section.precision != Precision::Float32;
                pulls.push(Pull { schema, step, parts, to: &mut [], refusal: None });
                places.push((place, bytes.len(), vec![0.0; if is_narrow { values } else { 0 }]));
                end = bytes.end.next_multiple_of(size_of::<f32>());
                bytes.start as u32..bytes.end as u32
            });
        }
        if pulls.is_empty() {
            return Ok(());
        }
        let (mut rest, mut narrow, mut sections) = (answer(end), Vec::new(), Vec::new());
        for (pull, (place, bytes, wide)) in pulls.iter_mut().zip(&mut places) {
            let room = rest.split_off_mut(..bytes.next_multiple_of(size_of::<f32>()));
            let room = &mut room.unwrap_or_default()[..*bytes];
            sections.push(*place);
            if !wide.is_empty() {
                narrow.push((sections.len() - 1, frame.head.sections[*place].precision, room));
                pull.to = wide;
            } else if !room.is_empty() {
                pull.to = bytemuck::cast_slice_mut(room);
            }
        }
        store.pull(&mut pulls)?;
        narrow
            .into_iter()
            .for_each(|(pull, precision, to)| precision.encode_into(pulls[pull].to, to));
        for (Pull { refusal, .. }, place) in pulls.into_iter().zip(sections) {
            refusal.into_iter().for_each(|refusal| outcomes[place] = Err(refusal));
        }
        Ok(())
    }

    /// Carries out all sections but the pulls.
    async fn change(
        self: &Rc<Self>,
        frame: &Frame<'_>,
        outcomes: &mut Outcomes,
    ) -> Result<Vec<Receipt>, Refusal> {
        self.host().measure_memory();
        let _aside = self.beside_save(frame).await;
        let (store, sharding) = (self.store(), self.store().sharding());
        let (mut pushes, mut places, mut receipts) = (Vec::new(), Vec::new(), Vec::new());
        let mut reserved = Vec::new();
        for (place, (Section { parameter, intent, .. }, parts)) in frame.sections().enumerate() {
            let schema = || store.schema_of(*parameter);
            let outcome = match intent {
                Intent::Pull { .. } => continue,
                Intent::Push(stamp, purpose) => schema().and_then(|schema| {
                    schema.check_push(sharding, purpose, parts, &mut self.distinct.borrow_mut())?;
                    let room = store.make_room(&schema, (stamp.id, purpose), parts)?;
                    pushes.push(Push::new(schema, (*stamp, purpose), parts, room));
                    places.push(place);
                    Ok(())
                }),
                Intent::Initialize => {
                    self.initialize(schema(), parts).await.map(|it| receipts.extend(it))
                }
                Intent::Reserve(id, purpose) => schema().and_then(|schema| {
                    parts.iter().try_for_each(|part| schema.check_keys(sharding, part))?;
                    store.reserve(&schema, (*id, purpose), parts)?;
                    reserved.push(*id);
                    Ok(())
                }),
                Intent::Release(id) => {
                    store.give_up(*id);
                    Ok(())
                }
            };
            outcomes[place] = outcome.map(|()| 0..0);
        }
        if !reserved.is_empty() {
            self.host().spawn(self.clone().expire(reserved));
        }
        if !pushes.is_empty() {
            receipts.extend(self.push(&pushes).await?);
        }
        for (push, place) in pushes.iter().zip(places) {
            outcomes[place] = push.outcome().map(|()| 0..0);
        }
        Ok(receipts)
    }

    async fn push(&self, pushes: &[Push<'_>]) -> Result<Vec<Receipt>, Refusal> {
        let (shared, here, parts) = (&*self.shared, self.here(), ByShard::of(pushes));
        let mut groups = parts.groups(self.host().shards_together());
        // Threads begin at different shards, so that they do not queue for the same locks.
        let first = groups.len() * self.thread / shared.workers.len();
        groups.rotate_left(first);
        let is_staged = shared.store.mode() == Mode::Sync;
        let write = |group: &Group<'_>| {
            shared.check_can_train()?;
            match is_staged {
                true => shared.store.stage(pushes, group),
                false => {
                    shared.with_worker(here, |worker| shared.store.apply(pushes, group, worker))
                }
            }
        };
        let helpers = if is_staged { 0 } else { self.helpers(parts.values()) };
        let receipts = self.write(&groups, helpers, write).await?;
        for (group, receipts) in groups.iter().zip(&receipts) {
            self.host().observe(Milestone::Written(pushes, group, receipts));
        }
        Ok(receipts.concat())
    }

    async fn initialize(
        &self,
        schema: Result<Arc<Schema>, Refusal>,
        parts: &[Part<'_>],
    ) -> Result<Vec<Receipt>, Refusal> {
        let (schema, store) = (schema?, self.store());
        schema.check_values(store.sharding(), parts, &mut self.distinct.borrow_mut())?;
        let helpers = self.helpers(parts.iter().map(|part| part.values.len()).sum());
        self.write(parts, helpers, |&part| store.initialize(&schema, part)).await
    }

    async fn expire(self: Rc<Self>, ids: Vec<PushId>) {
        self.host().sleep(RESERVATION_LIMIT).await;
        // The push may be waiting for the save.
        while self.shared.saves.load(Relaxed) > 0 {
            self.host().sleep(RESERVATION_LIMIT).await;
        }
        ids.into_iter().for_each(|id| self.store().give_up(id));
    }

    /// Returns once there is room for the old values that the frame would set aside for a save.
    async fn beside_save(&self, frame: &Frame<'_>) -> Option<Room> {
        let (store, mut patience) = (self.store(), SaveWait::default());
        while self.shared.saves.load(Relaxed) > 0 {
            let applied = frame.sections().filter_map(|(section, parts)| {
                let step = match section.intent {
                    Intent::Initialize => 0,
                    Intent::Push(stamp, _) if store.mode() != Mode::Sync => stamp.step,
                    _ => return None,
                };
                Some((store.schema_of(section.parameter).ok()?, parts, step))
            });
            match store.room_to_apply(applied) {
                None => patience.await_save(self).await,
                room => return room,
            }
        }
        None
    }
}
