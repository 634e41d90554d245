//! Sends transfers to their shards' owners, and again wherever a shard has moved.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, stream};
use sateen_model::{Progress, Refusal, Reply, ServerId, Trainer};

use super::packing::{Load, Transfer, all_parts, bytes_of, pack};
use super::{Courier, Error, Result};
use crate::{Answered, CallError, Driver, Link, yield_once};

/// The most connections to one server, which has a thread for each if it has so many.
const MAX_LANES: usize = 4;
/// How long a server's report of its spare memory is trusted.
const ALLOWANCE_LIMIT: Duration = Duration::from_secs(1);

/// What a server has said of itself in its last answer, and when.
pub(super) struct Heard {
    allowance: u64,
    threads: usize,
    at: Duration,
}

/// Takes the values that answer some parts of a transfer: its place, theirs, and the bytes.
pub(super) type Arrive<'a> = &'a dyn Fn(usize, &[usize], &[u8]) -> std::result::Result<(), Refusal>;

/// What has become of one transfer.
#[derive(Clone)]
pub(super) struct Fate {
    pub(super) outcome: Result<()>,
    /// The number of frames that had parts of it, repeats included.
    pub(super) frames: usize,
}

impl<D: Driver> Courier<D> {
    /// Sends transfers that have no values for an answer.
    pub(super) async fn deliver(&self, transfers: &[Transfer<'_>]) -> Vec<Fate> {
        self.scatter(transfers, None, &|_, _, _| Ok(())).await.0
    }

    /// Sends each part until it is answered. `end` goes with the last frame if that goes alone to
    /// the roster's owner, and the reply is returned if that frame's answer has one.
    pub(super) async fn scatter(
        &self,
        transfers: &[Transfer<'_>],
        end: Option<(Trainer, &Progress)>,
        arrive: Arrive<'_>,
    ) -> (Vec<Fate>, Option<Reply>) {
        let mut fates = vec![Fate { outcome: Ok(()), frames: 0 }; transfers.len()];
        let (mut pending, mut reply) = (all_parts(transfers), None);
        let sent = self.limited("the servers", async |attempts| {
            let mut map = self.router.map()?;
            loop {
                let loads = pack(&map, transfers, &pending);
                let is_last = |load: &Load| {
                    load.owner == map.owner(map.sharding().roster())
                        && fates.iter().all(|fate| fate.outcome.is_ok())
                };
                let end = end.filter(|_| matches!(&loads[..], [only] if is_last(only)));
                // Each frame leaves before the next is built.
                let paced = stream::iter(loads.iter().enumerate()).then(async |(place, load)| {
                    if place > 0 {
                        yield_once().await;
                    }
                    load
                });
                let send = async |load| (load, self.send(load, transfers, end, arrive).await);
                let mut answers = pin!(paced.map(send).buffer_unordered(usize::MAX));
                let mut again = vec![Vec::new(); transfers.len()];
                // All answers are awaited even after a lack of memory, or a reservation could
                // follow its release.
                while let Some((load, answer)) = answers.next().await {
                    let mut answer = attempts.judge(answer);
                    reply = answer.as_mut().ok().and_then(|it| it.as_mut()?.reply.take());
                    for (section, (transfer, places)) in load.sections.iter().enumerate() {
                        fates[*transfer].frames += 1;
                        let refusal = match &answer {
                            Ok(Some(answered)) => answered.outcomes[section].as_ref().err(),
                            Ok(None) => {
                                again[*transfer].extend(places);
                                None
                            }
                            Err(refusal) => Some(refusal),
                        };
                        refusal.into_iter().for_each(|it| fates[*transfer].fail(it.clone().into()));
                    }
                    if fates.iter().all(Fate::is_final) {
                        return Ok(());
                    }
                }
                let refused = again.iter_mut().zip(&fates).filter(|it| it.1.outcome.is_err());
                refused.for_each(|(places, _)| places.clear());
                pending = again;
                if pending.iter().all(Vec::is_empty) {
                    return Ok(());
                }
                map = self.router.recover(&map, attempts).await?;
            }
        });
        if let Err(error) = sent.await {
            let unsent = fates.iter_mut().zip(&pending).filter(|(_, places)| !places.is_empty());
            unsent.for_each(|(fate, _)| fate.fail(error.clone()));
        }
        (fates, reply)
    }

    /// Sends one frame, once. The answer has an outcome for each section.
    async fn send(
        &self,
        load: &Load,
        transfers: &[Transfer<'_>],
        end: Option<(Trainer, &Progress)>,
        arrive: Arrive<'_>,
    ) -> std::result::Result<Answered, CallError> {
        let threads = self.heard.borrow().get(&load.owner).map_or(1, |heard| heard.threads);
        let lanes = (load.owner, threads.min(MAX_LANES));
        let read = |mut answered: Answered, bytes: &[u8]| {
            if answered.outcomes.len() != load.sections.len() {
                return Err(Refusal::Failed("a server has answered another frame".into()));
            }
            for (outcome, (transfer, places)) in answered.outcomes.iter_mut().zip(&load.sections) {
                let Ok(range) = outcome else { continue };
                let own = bytes.get(range.start as usize..range.end as usize).unwrap_or_default();
                if let Err(refusal) = arrive(*transfer, places, own) {
                    *outcome = Err(refusal);
                }
            }
            Ok(answered)
        };
        let call = async |link: &D::Link| {
            let mut frame = load.frame(transfers);
            frame.head.end = end.map(|(trainer, progress)| (trainer, progress.clone()));
            link.send(&frame, read).await
        };
        let answered = self.router.call_on(lanes, Some(load.bytes), call).await??;
        self.hear(load.owner, &answered);
        Ok(answered)
    }

    fn hear(&self, server: ServerId, Answered { allowance, threads, .. }: &Answered) {
        let (all, at) = (&mut *self.heard.borrow_mut(), self.router.driver().now());
        let heard = Heard { allowance: *allowance, threads: *threads as usize, at };
        if all.insert(server, heard).is_none()
            && let Ok(map) = self.router.map()
        {
            all.retain(|server, _| map.addresses().contains_key(server));
        }
    }

    /// Whether these pushes cannot be taken in part for lack of memory: they fit one frame, or all
    /// their servers have just reported plenty of room.
    pub(super) fn is_allowed(&self, transfers: &[Transfer<'_>]) -> bool {
        let Ok(map) = &self.router.map() else { return true };
        let (heard, now) = (self.heard.borrow(), self.router.driver().now());
        let allows = |server, bytes: usize| {
            heard.get(server).is_some_and(|it: &Heard| {
                it.allowance >= bytes as u64 && now.saturating_sub(it.at) < ALLOWANCE_LIMIT
            })
        };
        let total = transfers.iter().map(|it| bytes_of(it.keys)).sum();
        if map.addresses().keys().all(|server| allows(server, total)) {
            return true;
        }
        let loads = pack(map, transfers, &all_parts(transfers));
        let mut totals = BTreeMap::<_, usize>::new();
        loads.iter().for_each(|load| *totals.entry(&load.owner).or_default() += load.bytes);
        loads.len() == 1 || totals.into_iter().all(|(server, bytes)| allows(server, bytes))
    }
}

impl Fate {
    /// Whether it has failed for another reason than a lack of memory, after which a trainer goes on.
    fn is_final(&self) -> bool {
        !matches!(self.outcome, Ok(()) | Err(Error::Refused(Refusal::Full(_))))
    }

    fn fail(&mut self, error: Error) {
        if !self.is_final() {
            self.outcome = Err(error);
        }
    }
}
