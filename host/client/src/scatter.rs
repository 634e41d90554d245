//! Sends the parts of a pull or a push to their shards' owners.
//!
//! A server accepts a message whole or not at all. So a push of several messages first reserves its
//! memory on each server, unless all of them have just reported plenty of room.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sateen_model::{Parameter, Part, Precision, Purpose, Refusal, ServerId, ShardMap};
use sateen_wire::{CallError, MESSAGE_BYTES, Parcel, ServerStub};

use crate::pushes::Push;
use crate::session::Session;
use crate::{Error, Result};

/// How long a server's report of its spare memory is trusted.
const ALLOWANCE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) parameter: &'a Parameter,
    pub(crate) parts: &'a [Part],
    /// The step of a sync trainer's pull, and otherwise 0.
    pub(crate) step: u64,
    pub(crate) transfer: Precision,
    pub(crate) purpose: &'a Purpose,
}

/// The parts of a [`Outgoing`] that go to one server in one call.
pub(crate) struct Message {
    owner: ServerId,
    pub(crate) places: Vec<usize>,
    bytes: usize,
}

impl Session {
    /// Delivers a push. After [`Error::Full`], none of it is applied.
    pub(crate) async fn push(&self, push: &Push) -> Result<()> {
        let Push { parameter, transfer, purpose, parts, .. } = push;
        let outgoing = Outgoing { parameter, parts, step: 0, transfer: *transfer, purpose };
        let outcome = self.deliver(push, outgoing).await;
        // A full server must still learn the step, or no row would grow old enough to be evicted.
        if push.carries_step && matches!(outcome, Err(Error::Full(_))) {
            let empty = |part: &Part| Part { keys: Vec::new(), values: Vec::new(), ..*part };
            let parts = &Vec::from_iter(parts.iter().map(empty));
            self.deliver(push, Outgoing { parts, ..outgoing }).await?;
        }
        outcome
    }

    async fn deliver(&self, push: &Push, outgoing: Outgoing<'_>) -> Result<()> {
        let Push { stamp, needs_room, .. } = push;
        if *needs_room && !self.can_skip_reserve(outgoing) {
            self.reserve(push, outgoing).await?;
        }
        let calls = Cell::new(0);
        let call = async |server: &ServerStub, parcel: &Parcel<&Part>| {
            calls.set(calls.get() + 1);
            server.push(parcel, *stamp).await
        };
        match self.scatter(outgoing, call, |message, bytes| self.allow(&message, bytes)).await {
            Err(Error::Full(why)) if calls.get() > 1 => {
                Err(Error::Failed(format!("{why}; a part of the push may have been applied")))
            }
            outcome => outcome,
        }
    }

    fn can_skip_reserve(&self, outgoing: Outgoing<'_>) -> bool {
        let Ok(map) = self.router.map() else { return true };
        let (messages, allowances) =
            (outgoing.messages(&map, 0..outgoing.parts.len()), self.allowances.borrow());
        let mut totals = BTreeMap::<_, u64>::new();
        messages.iter().for_each(|it| *totals.entry(it.owner).or_default() += it.bytes as u64);
        let is_allowed = |(owner, total): (&ServerId, &u64)| {
            allowances
                .get(owner)
                .is_some_and(|(bytes, at)| bytes >= total && at.elapsed() < ALLOWANCE_LIMIT)
        };
        messages.len() == 1 || totals.iter().all(is_allowed)
    }

    fn allow(&self, message: &Message, bytes: u64) {
        let allowances = &mut *self.allowances.borrow_mut();
        if allowances.insert(message.owner, (bytes, Instant::now())).is_none() {
            allowances.retain(|_, (_, at)| at.elapsed() < ALLOWANCE_LIMIT);
        }
    }

    async fn reserve(&self, Push { stamp, .. }: &Push, outgoing: Outgoing<'_>) -> Result<()> {
        let call = async |server: &ServerStub, parcel: &Parcel<&Part>| {
            server.reserve(parcel, *stamp).await
        };
        let bare = |part: &Part| Part { keys: part.keys.clone(), values: Vec::new(), ..*part };
        // A message without keys releases the push's reservations.
        let mut parts =
            Vec::from_iter(outgoing.parts.iter().filter(|it| !it.keys.is_empty()).map(bare));
        let done = |message, bytes| self.allow(&message, bytes);
        let reserved = self.scatter(Outgoing { parts: &parts, ..outgoing }, call, done).await;
        if let Err(Error::Full(_)) = reserved {
            parts.iter_mut().for_each(|part| part.keys.clear());
            self.scatter(Outgoing { parts: &parts, ..outgoing }, call, |_, _| ()).await?;
        }
        reserved
    }

    /// Sends each part to its shard's owner, with retries. `done` gets each message's answer.
    pub(crate) async fn scatter<T>(
        &self,
        outgoing: Outgoing<'_>,
        call: impl AsyncFn(&ServerStub, &Parcel<&Part>) -> std::result::Result<T, CallError>,
        mut done: impl FnMut(Message, T),
    ) -> Result<()> {
        let Outgoing { parameter, parts, step, transfer, purpose } = outgoing;
        let mut pending: Vec<usize> = (0..parts.len()).collect();
        self.limited("the servers", async |attempts| {
            let send = async |message: Message| {
                let parts = message.places.iter().map(|&place| &parts[place]).collect();
                let parcel = Parcel {
                    step,
                    parameter: parameter.reference(),
                    precision: transfer,
                    purpose: purpose.clone(),
                    parts,
                };
                let call = async |server: &ServerStub| call(server, &parcel).await;
                (self.router.call_with(message.owner, Some(message.bytes), call).await, message)
            };
            let mut map = self.router.map()?;
            loop {
                let messages = outgoing.messages(&map, pending.drain(..));
                let mut answers: FuturesUnordered<_> = messages.into_iter().map(&send).collect();
                let mut refusal = None;
                // Await all answers even after `Full`, or a reservation could follow its release.
                while let Some((outcome, message)) = answers.next().await {
                    match attempts.judge(outcome) {
                        Ok(Some(answer)) => done(message, answer),
                        Ok(None) => pending.extend(message.places),
                        Err(full @ Refusal::Full(_)) => refusal = Some(full),
                        Err(refusal) => return Err(refusal),
                    }
                }
                if refusal.is_some() || pending.is_empty() {
                    return refusal.map_or(Ok(()), Err);
                }
                map = self.router.recover(&map, attempts).await?;
            }
        })
        .await
    }
}

impl Outgoing<'_> {
    /// Packs the parts with the indices `places` into messages for their owners.
    fn messages(&self, map: &ShardMap, places: impl Iterator<Item = usize>) -> Vec<Message> {
        let mut messages: Vec<Message> = Vec::new();
        // The index of each server's latest message.
        let mut open: BTreeMap<ServerId, usize> = BTreeMap::new();
        for place in places {
            let Part { shard, keys, .. } = &self.parts[place];
            let owner = map.owner(*shard);
            let bytes = size_of_val(&keys[..]) + self.parameter.values_of(keys) * size_of::<f32>();
            match open
                .get(&owner)
                .map(|&at| &mut messages[at])
                .filter(|it| it.bytes < MESSAGE_BYTES)
            {
                Some(message) => {
                    message.places.push(place);
                    message.bytes += bytes;
                }
                None => {
                    open.insert(owner, messages.len());
                    messages.push(Message { owner, places: vec![place], bytes });
                }
            }
        }
        messages
    }
}
