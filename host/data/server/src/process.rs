//! What all threads of the process share.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sateen_credentials::Credentials;
use sateen_job_folder::JobDir;
use sateen_model::{ServerId, Sharding};
use sateen_service::Shared;
use sateen_storage::ShardStore;
use tokio::sync::SetOnce;

use crate::load::Load;
use crate::memory::Memory;
use crate::optimizers::Optimizers;

pub(crate) struct Process {
    pub(crate) shared: Arc<Shared>,
    pub(crate) credentials: Credentials,
    pub(crate) is_tcp_only: bool,
    /// The threads that help a serving thread with a large step, and that restore shards.
    pub(crate) helpers: ThreadPool,
    pub(crate) optimizers: Optimizers,
    /// Why this server cannot run the job's optimizers.
    pub(crate) unfit: SetOnce<String>,
    pub(crate) memory: Memory,
    pub(crate) load: Load,
}

impl Process {
    pub(crate) fn new(dir: &JobDir, id: ServerId, sateen: &Path) -> anyhow::Result<Arc<Self>> {
        let stored = dir.stored_job()?;
        let (job, sharding) = (&stored.job, Sharding::new(stored.shards));
        let (servers, sharding) =
            job.servers.as_ref().zip(sharding).context("the job has no servers")?;
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = servers.threads.map_or(cpus.min(sharding.count()), |it| it as usize);
        let memory = Memory::new(&servers.needs);
        let store = ShardStore::new(id, job.mode, job.seed, sharding, memory.host.most_bytes);
        let helpers = ThreadPoolBuilder::new().num_threads(threads);
        Ok(Arc::new(Self {
            shared: Shared::new(store, threads),
            credentials: dir.credentials()?,
            helpers: helpers.thread_name(|number| format!("helper-{number}")).build()?,
            optimizers: Optimizers::new(dir, sateen)?,
            is_tcp_only: servers.is_tcp_only,
            unfit: SetOnce::new(),
            memory,
            load: Load::new(threads.min(cpus)),
        }))
    }
}
