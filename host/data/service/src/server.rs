//! One thread of a server: the calls without bulk, and the waits that all calls share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::{
    Answer, Distinct, Epoch, Parameter, Query, Refusal, Report, ServerState, ShardId,
};
use sateen_protocol::{Call, Router, pack, until};
use sateen_storage::{Receipt, ShardStore};
use tokio::sync::Notify;

use crate::{Host, Milestone, Shared};

/// The longest wait for a report, which is also a heartbeat and carries the job's step.
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// The values for each helper thread. Applying them takes a few times as long as waking a thread.
const VALUES_A_HELPER: usize = 64 << 10;

/// Its waits have no time limit, since each caller has its own.
pub struct Server<H: Host> {
    pub shared: Arc<Shared>,
    pub router: Router<H>,
    /// The serving thread that this is, or that works for it.
    pub(crate) thread: usize,
    pub(crate) distinct: RefCell<Distinct>,
}

impl<H: Host> Server<H> {
    /// Starts the serving thread of this number, which takes trainers' and peers' connections.
    pub fn serving(shared: &Arc<Shared>, host: H, thread: usize) -> Rc<Self> {
        let server = Self::new(shared, host, thread);
        server.host().spawn(server.clone().drive_steps());
        server.host().spawn(server.clone().follow_peers());
        server
    }

    /// Starts the thread that takes the master's connections. It runs no optimizer and waits for no
    /// shard, so a busy server is not taken for a silent one.
    pub fn controlling(shared: &Arc<Shared>, host: H) -> Rc<Self> {
        let server = Self::new(shared, host, 0);
        server.host().spawn(server.clone().follow_maps());
        server.host().spawn(server.clone().copy_to_learners());
        server
    }

    fn new(shared: &Arc<Shared>, host: H, thread: usize) -> Rc<Self> {
        let router = Router::new(host, shared.maps.clone());
        Rc::new(Self { shared: shared.clone(), router, thread, distinct: RefCell::default() })
    }

    pub fn host(&self) -> &H {
        self.router.driver()
    }

    pub fn store(&self) -> &ShardStore {
        &self.shared.store
    }

    /// Carries out a call, and returns its packed answer.
    pub async fn answer(self: &Rc<Self>, call: Call<'_>) -> Result<Vec<u8>, Refusal> {
        let packed = match call {
            Call::Declare(parameter, shards) => pack(&self.declare(&parameter, &shards).await?),
            Call::Ask(request) => pack(&self.ask(&request).await?),
            Call::Query(query) => pack(&self.query(&query).await?),
            Call::Feed(request) => return self.feed(request.into_owned()).await,
            Call::Parked(number, offset) => pack(&self.shared.followers.piece(number, offset)?),
            Call::Exchange(map) => pack(&self.exchange(map.into_owned()).await?),
            Call::Close(closing, shards) => pack(&self.close(&closing, &shards).await?),
            Call::Report(master, seen) => pack(&self.report(master, seen.as_deref()).await?),
        };
        packed.map_err(|error| Refusal::Failed(error.to_string()))
    }

    async fn declare(&self, parameter: &Parameter, shards: &[ShardId]) -> Result<u64, Refusal> {
        self.owning(shards.iter().copied()).await?;
        self.host().measure_memory();
        let store = self.store();
        let _room =
            store.room_to_declare(parameter, shards).inspect_err(|it| self.tell_if_full(it))?;
        let declared = self.write(shards, 0, |&shard| store.declare(shard, parameter)).await?;
        let (keys, receipts): (Vec<_>, Vec<_>) = declared.into_iter().unzip();
        self.safe(receipts).await.map(|()| keys.iter().sum())
    }

    async fn query(&self, query: &Query) -> Result<Answer, Refusal> {
        let shards = match query {
            Query::Count(_, shards) => shards.clone(),
            Query::Stored { keys, .. } => keys.iter().map(|(shard, _)| *shard).collect(),
            Query::Scan { shard, .. } => vec![*shard],
            Query::Optimizer(..) => Vec::new(),
        };
        self.owning(shards).await?;
        self.shared.with_worker(self.here(), |worker| Ok(self.store().answer(query, worker)?))
    }

    async fn report(&self, master: Epoch, seen: Option<&ServerState>) -> Result<Report, Refusal> {
        let shared = &self.shared;
        shared.check_master(master)?;
        let is_news = || (seen != Some(&shared.server_state())).then_some(());
        self.host().within(REPORT_EVERY, until(&shared.wakes.news, is_news)).await;
        self.host().measure_memory();
        let mut report = Report { server_state: shared.server_state(), ..shared.store.report() };
        self.host().complete(&mut report);
        Ok(report)
    }

    /// This thread's number and the time, for work that may move to a helper.
    pub(crate) fn here(&self) -> (usize, Duration) {
        (self.thread, self.host().now())
    }

    pub(crate) fn tell_if_full(&self, refusal: &Refusal) {
        self.shared.tell_if_full(refusal, self.host().now());
    }

    /// The number of threads that should help with an update of so many values.
    pub(crate) fn helpers(&self, values: usize) -> usize {
        (values / VALUES_A_HELPER).clamp(1, self.shared.workers.len()) - 1
    }

    /// Works on each of `items`, which may add to the logs.
    pub(crate) async fn write<I: Sync, T: Send>(
        &self,
        items: &[I],
        helpers: usize,
        work: impl Fn(&I) -> Result<T, Refusal> + Sync,
    ) -> Result<Vec<T>, Refusal> {
        let outcomes = self.host().each(items, helpers, work).await;
        self.shared.wakes.written.notify_waiters();
        outcomes.into_iter().collect()
    }

    /// Waits until `holds` returns true, and asks it again after each of `notices`.
    pub(crate) async fn until(
        &self,
        notices: &Notify,
        holds: impl Fn() -> Result<bool, Refusal>,
    ) -> Result<(), Refusal> {
        let probe = || self.shared.check_health().and_then(|()| holds()).map(|it| it.then_some(()));
        match probe()? {
            Some(()) => Ok(()),
            None => until(notices, || probe().transpose()).await,
        }
    }

    /// Refuses unless this server owns `shards`, and waits for any that it is just taking over.
    pub(crate) async fn owning(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
    ) -> Result<(), Refusal> {
        for shard in shards {
            self.until(self.shared.acknowledged(shard), || self.store().is_serving(shard)).await?;
        }
        Ok(())
    }

    /// Waits until every replica has the log up to each of `receipts`.
    pub(crate) async fn safe(
        &self,
        receipts: impl IntoIterator<Item = Receipt>,
    ) -> Result<(), Refusal> {
        for receipt in receipts {
            let notices = self.shared.acknowledged(receipt.shard);
            self.until(notices, || self.store().is_safe(&receipt)).await?;
            self.host().observe(Milestone::Safe(receipt));
        }
        Ok(())
    }
}
