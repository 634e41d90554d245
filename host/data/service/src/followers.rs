//! Answers followers. No step waits for one, and what is kept for one has a time limit.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sateen_model::{Bulk, Fed, Feed, Refusal, ShardChanges};
use sateen_protocol::{Malformed, pack, until};
use sateen_storage::Delivery;

use crate::{Host, Server};

/// How long a request waits for its revision. After that, training is slow enough or at rest, and
/// the follower will find all shards at one revision anyway.
const WAIT_LIMIT: Duration = Duration::from_millis(100);
/// The most bytes in one message. A larger answer is parked, and fetched in pieces.
const PIECE_BYTES: usize = 4 << 20;
/// A parked answer is dropped once no piece has been fetched for this long.
const PARKING_LIMIT: Duration = Duration::from_secs(10);
/// A server that ends stays this long at most, so that its followers get the last step.
const FAREWELL: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(crate) struct Followers {
    parked: Mutex<BTreeMap<u64, Parked>>,
    last_asked: Mutex<Option<Duration>>,
}

struct Parked {
    packed: Vec<u8>,
    was_fetched: bool,
    /// It has the memory for `packed`.
    _delivery: Arc<Delivery>,
}

impl Followers {
    /// The follower takes a refusal for a lost answer, and asks anew.
    pub(crate) fn piece(&self, number: u64, offset: u64) -> Result<Bulk<u8>, Refusal> {
        let all = &mut *self.parked.lock();
        let parked = all.get_mut(&number).ok_or(Refusal::StaleMap)?;
        let rest = parked.packed.get(offset as usize..).ok_or(Refusal::StaleMap)?;
        let piece = rest[..rest.len().min(PIECE_BYTES)].to_vec();
        parked.was_fetched = true;
        if rest.len() <= PIECE_BYTES {
            all.remove(&number);
        }
        Ok(Bulk(piece))
    }
}

fn failed(Malformed(why): Malformed) -> Refusal {
    Refusal::Failed(why)
}

impl<H: Host> Server<H> {
    /// Returns the packed answer. The shards are read on another thread, so this one goes on
    /// serving trainers.
    pub(crate) async fn feed(self: &Rc<Self>, request: Feed) -> Result<Vec<u8>, Refusal> {
        if request.shards.len() > self.store().sharding().count() {
            return Err(Refusal::Invalid("a follower has named a shard twice".into()));
        }
        self.owning(Vec::from_iter(request.shards.iter().map(|(shard, _)| *shard))).await?;
        *self.shared.followers.last_asked.lock() = Some(self.host().now());
        let (shared, may_wait) = (self.shared.clone(), request.at.is_some());
        let (delivery, mut receipts) =
            self.host().aside(move || shared.store.feed(request)).await?;
        if may_wait {
            let has_come = || (!delivery.is_waiting()).then_some(());
            self.host().within(WAIT_LIMIT, until(&self.shared.wakes.written, has_come)).await;
            let (shared, own) = (self.shared.clone(), delivery.clone());
            receipts.extend(self.host().aside(move || shared.store.end_wait(&own)).await?);
        }
        self.shared.wakes.written.notify_waiters();
        self.safe(receipts).await?;

        let changes = delivery.take();
        if changes.iter().map(ShardChanges::bytes).sum::<usize>() <= PIECE_BYTES {
            return pack(&Fed::Whole(changes)).map_err(failed);
        }
        let packed = self.host().aside(move || pack(&changes)).await.map_err(failed)?;
        let (number, bytes) = (self.shared.next_number(), packed.len() as u64);
        let parked = Parked { packed, was_fetched: true, _delivery: delivery };
        self.shared.followers.parked.lock().insert(number, parked);
        self.host().spawn(self.clone().unpark(number));
        pack(&Fed::Parked { number, bytes }).map_err(failed)
    }

    async fn unpark(self: Rc<Self>, number: u64) {
        let parked = &self.shared.followers.parked;
        while parked.lock().get_mut(&number).is_some_and(|it| std::mem::take(&mut it.was_fetched)) {
            self.host().sleep(PARKING_LIMIT).await;
        }
        parked.lock().remove(&number);
    }

    /// Call it before the process ends. It returns at once unless a follower has just asked.
    pub async fn see_followers_off(&self) {
        let last_asked = *self.shared.followers.last_asked.lock();
        if last_asked.is_some_and(|at| self.host().now() < at + FAREWELL) {
            self.host().sleep(FAREWELL).await;
        }
    }
}
