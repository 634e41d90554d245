//! Carries out the work in a client's outbox.
//!
//! A server has the memory for a whole section, or takes none of it. So a push of several frames first reserves its
//! memory on each server, unless all of them have just reported plenty of room.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{join, join_all};
use sateen_model::{Parameter, Precision, Progress, Refusal, Reply, Request, ServerId, ShardId};

use super::outbox::{Answer, Busy, Errand, Work};
use super::packing::Transfer;
use super::pull::PullInFlight;
use super::pushes::PushInFlight;
use super::scatter::{Fate, Heard};
use super::steps::Ending;
use super::{Client, Error, Result};
use crate::{Attempts, Driver, Intent, Link, Parts, Router, unless};

pub struct Courier<D: Driver> {
    pub(super) router: Router<D>,
    /// The job's `training.timeout`.
    limit: Duration,
    pub(super) heard: RefCell<BTreeMap<ServerId, Heard>>,
}

impl<D: Driver> Courier<D> {
    /// Works for `client` until that is closed. No operation waits longer than `limit`.
    pub async fn run(client: &Client, router: Router<D>, limit: Duration) {
        let courier = Rc::new(Self { router, limit, heard: RefCell::default() });
        while let Some((Work { pulls, pushes, end, errands, .. }, busy)) =
            client.outbox.take().await
        {
            if !pulls.is_empty() {
                courier.spawn(&busy, async |courier| courier.pull(pulls).await);
            }
            if !pushes.is_empty() {
                courier.spawn(&busy, async |courier| courier.push(pushes, end).await);
            }
            for errand in errands {
                courier.spawn(&busy, async |courier| courier.carry_out(errand).await);
            }
        }
    }

    fn spawn(self: &Rc<Self>, busy: &Busy, task: impl AsyncFnOnce(&Self) + 'static) {
        let (courier, busy) = (self.clone(), busy.another());
        self.router.driver().spawn(async move {
            task(&courier).await;
            drop(busy);
        });
    }

    pub(super) async fn limited<T>(
        &self,
        awaited: &str,
        work: impl AsyncFnOnce(&mut Attempts) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        let mut attempts = Attempts::default();
        match self.router.driver().within(self.limit, work(&mut attempts)).await {
            Some(outcome) => Ok(outcome?),
            None => Err(Error::TimedOut(attempts.timed_out(self.limit, awaited))),
        }
    }

    async fn carry_out(&self, errand: Errand) {
        async fn answer<T>(mut answer: Answer<T>, work: impl Future<Output = Result<T>>) {
            let outcome = unless(answer.closed(), work).await;
            outcome.map(|outcome| answer.send(outcome));
        }
        match errand {
            Errand::Ask(awaited, request, to) => answer(to, self.ask(&awaited, &request)).await,
            Errand::End(ending, request, to) => drop(to.send(self.end(ending, &request).await)),
            Errand::Declare(parameter, to) => answer(to, self.declare(&parameter)).await,
            Errand::Initialize(parameter, Parts { keys, values }, to) => {
                let (parameter, keys, values) = (&*parameter, &*keys, &values[..]);
                let (precision, intent) = (Precision::Float32, Intent::Initialize);
                let transfer =
                    Transfer { parameter, precision, intent, keys, values, is_cancelled: None };
                answer(to, async { self.deliver(&[transfer]).await.remove(0).outcome }).await;
            }
            Errand::Query(shards, about, to) => {
                let ask = async |owner, shards: &[ShardId]| {
                    self.router.call(owner, async |server| server.query(&about(shards)).await).await
                };
                let answers = self.limited("the servers", async |attempts| {
                    self.router.on_owners(attempts, shards, ask).await
                });
                answer(to, answers).await;
            }
        }
    }

    async fn ask(&self, awaited: &str, request: &Request) -> Result<Reply> {
        self.limited(awaited, async |attempts| self.router.ask(attempts, request).await).await
    }

    async fn end(&self, ending: Ending, request: &Request) -> Result<Reply> {
        let awaited = match request {
            Request::Take(_) => "a piece",
            Request::Amend(_) => "the other trainers to end their step, or to change the model too",
            _ => "the other trainers to end their step",
        };
        let reply = self.ask(awaited, request).await;
        ending.settle(reply.clone());
        reply
    }

    async fn declare(&self, parameter: &Parameter) -> Result<u64> {
        let declare = async |owner, shards: &[ShardId]| {
            self.router.call(owner, async |server| server.declare(parameter, shards).await).await
        };
        self.limited("the servers", async |attempts| {
            let mut shards = self.router.map()?.sharding().shards_of(parameter);
            // One shard first, so that of two clashing declarations, one wins on all.
            let first = self.router.on_owners(attempts, shards.next(), &declare).await?;
            let others = self.router.on_owners(attempts, shards, &declare).await?;
            Ok(first.iter().chain(&others).sum())
        })
        .await
    }

    async fn pull(&self, pulls: Vec<PullInFlight>) {
        let transfers = Vec::from_iter(pulls.iter().map(PullInFlight::transfer));
        let arrive =
            |pull: usize, places: &[usize], bytes: &[u8]| pulls[pull].arrive(places, bytes);
        let (fates, _) = self.scatter(&transfers, None, &arrive).await;
        pulls.into_iter().zip(fates).for_each(|(pull, fate)| pull.settle(fate.outcome));
    }

    /// Delivers pushes, and then any end of their step. After a lack of memory, none of that push
    /// is applied, and the step stays open.
    async fn push(&self, pushes: Vec<PushInFlight>, end: Option<(Ending, Progress)>) {
        let transfers = Vec::from_iter(pushes.iter().map(PushInFlight::transfer));
        let (fates, reply) = if self.is_allowed(&transfers) {
            let end = end.as_ref().map(|(ending, progress)| (ending.trainer(), progress));
            self.scatter(&transfers, end, &|_, _, _| Ok(())).await
        } else {
            (self.deliver_with_care(&pushes, &transfers).await, None)
        };
        let mut has_all = true;
        for (push, Fate { outcome, frames }) in pushes.into_iter().zip(fates) {
            let outcome = match outcome {
                Err(Error::Refused(Refusal::Full(why))) if frames > 1 => {
                    Err(Refusal::Failed(format!("{why}; a part of the push may have been applied"))
                        .into())
                }
                Err(full @ Error::Refused(Refusal::Full(_))) if push.carries_step => {
                    self.tell_step(&push).await.and(Err(full))
                }
                outcome => outcome,
            };
            has_all &= outcome.is_ok();
            push.settle(outcome);
        }
        match (end, reply) {
            (None, _) => {}
            (Some((ending, _)), _) if !has_all => ending.withdraw(),
            (Some((ending, _)), Some(reply)) => ending.settle(Ok(reply)),
            (Some((ending, progress)), None) => {
                let end = Request::End(ending.trainer(), progress);
                drop(self.end(ending, &end).await);
            }
        }
    }

    /// Delivers each push alone, after any reservation. Those of one part lie in one frame anyway.
    async fn deliver_with_care(
        &self,
        pushes: &[PushInFlight],
        transfers: &[Transfer<'_>],
    ) -> Vec<Fate> {
        let is_small = |transfer: &Transfer<'_>| transfer.keys.spans.len() == 1;
        let alone = async |(push, transfer): (&PushInFlight, &Transfer<'_>)| {
            let transfer = std::slice::from_ref(transfer);
            if !self.is_allowed(transfer)
                && let Err(error) = self.reserve(push).await
            {
                return Fate { outcome: Err(error), frames: 0 };
            }
            self.deliver(transfer).await.remove(0)
        };
        let small = Vec::from_iter(transfers.iter().filter(|it| is_small(it)).cloned());
        let large = pushes.iter().zip(transfers).filter(|(_, transfer)| !is_small(transfer));
        let (small, large) = join(self.deliver(&small), join_all(large.map(alone))).await;
        let (mut small, mut large) = (small.into_iter(), large.into_iter());
        transfers
            .iter()
            .filter_map(|it| if is_small(it) { small.next() } else { large.next() })
            .collect()
    }

    /// A full server must still learn the step, or no row would grow old enough to be evicted.
    async fn tell_step(&self, push: &PushInFlight) -> Result<()> {
        let keys = &push.transfer().keys.emptied();
        self.deliver(&[Transfer { keys, ..push.transfer() }]).await.remove(0).outcome
    }

    async fn reserve(&self, push: &PushInFlight) -> Result<()> {
        let (id, whole) = (push.stamp.id, Transfer { values: &[], ..push.transfer() });
        let intent = Intent::Reserve(id, push.push.purpose.clone());
        let reserved = self.deliver(&[Transfer { intent, ..whole }]).await.remove(0).outcome;
        if let Err(Error::Refused(Refusal::Full(_))) = reserved {
            let (intent, keys) = (Intent::Release(id), &whole.keys.emptied());
            self.deliver(&[Transfer { intent, keys, ..whole }]).await.remove(0).outcome?;
        }
        reserved
    }
}
