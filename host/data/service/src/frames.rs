//! Serves frames, where they have arrived. Each section has an outcome of its own, but a stale map
//! or a failure of the server refuses the whole frame.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sateen_model::{Mode, Part, PushId, Refusal, Request, ShardId};
use sateen_protocol::{Answered, Frame, Intent, Section};
use sateen_storage::{ByShard, Group, Push, Receipt, Room, Schema};

use crate::saves::SaveWait;
use crate::{Host, Milestone, Server};

/// A reservation expires after this time. A push follows it at once, unless its trainer has died.
const RESERVATION_LIMIT: Duration = Duration::from_secs(10);

pub(crate) type Outcomes = [Result<Range<u32>, Refusal>];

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
        if frame.head.sections.iter().any(|it| !it.intent.is_read()) {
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
                Intent::Pull { .. } | Intent::Refresh { .. } => continue,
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
