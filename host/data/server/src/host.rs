//! Gives a server's thread real time, connections and helpers.

use std::future::pending;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sateen_model::{Report, ServerId};
use sateen_protocol::{CallError, Driver};
use sateen_service::Host;
use sateen_wire::{Network, ServerStub};
use tokio::task::spawn_blocking;

use crate::process::Process;

/// The most shards that a frame locks together. Each makes other threads' pulls wait longer.
const SHARDS_TOGETHER: usize = 64;

pub(crate) struct Thread {
    pub(crate) process: Arc<Process>,
    network: Network,
}

impl Thread {
    pub(crate) fn new(process: &Arc<Process>) -> Self {
        Self { process: process.clone(), network: Network::for_bulk(process.credentials.clone()) }
    }
}

impl Driver for Thread {
    type Link = ServerStub;

    async fn connect(&self, server: ServerId, address: &str) -> Result<ServerStub, CallError> {
        self.network.connect(server, address).await
    }

    fn now(&self) -> Duration {
        self.network.now()
    }

    async fn sleep(&self, time: Duration) {
        self.network.sleep(time).await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.network.spawn(task);
    }
}

impl Host for Thread {
    /// This thread begins at once, while its helpers wake. It never yields.
    async fn each<I: Sync, T: Send>(
        &self,
        items: &[I],
        helpers: usize,
        work: impl Fn(&I) -> T + Sync,
    ) -> Vec<T> {
        let helpers = helpers.min(items.len().saturating_sub(1));
        if helpers == 0 {
            return items.iter().map(work).collect();
        }
        let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::with_capacity(items.len())));
        let share = || {
            let places = iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let own =
                Vec::from_iter(places.map_while(|place| Some((place, work(items.get(place)?)))));
            done.lock().extend(own);
        };
        self.process.helpers.in_place_scope(|scope| {
            (0..helpers).for_each(|_| scope.spawn(|_| share()));
            share();
        });
        let mut done = done.into_inner();
        done.sort_unstable_by_key(|(place, _)| *place);
        done.into_iter().map(|(_, outcome)| outcome).collect()
    }

    async fn aside<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match spawn_blocking(work).await {
            Ok(outcome) => outcome,
            // A panic aborts the process, so it is stopping.
            Err(_) => pending().await,
        }
    }

    fn shards_together(&self) -> usize {
        SHARDS_TOGETHER
    }

    fn measure_memory(&self) {
        self.process.memory.measure(self.process.shared.store.budget());
    }

    fn complete(&self, report: &mut Report) {
        let Process { memory, load, optimizers, .. } = &*self.process;
        (report.host, report.load) = (Some(memory.host.clone()), load.measure());
        report.calls = optimizers.take_calls();
    }
}
