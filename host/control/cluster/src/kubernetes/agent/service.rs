//! Answers the calls to an agent.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, iter};

use sateen_credentials::Secrets;
use sateen_job_folder::JobDir;
use sateen_journal::JournalReader;
use sateen_machine::{at_path, remove_folder};
use sateen_model::{ContainerId, LaunchId, Refusal};
use sateen_spec::{SERVERS, VOLUME, var};
use sateen_wire::PodService;
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::calls::{AgentStatus, CHUNK_BYTES, Call, Output};
use super::{files, layout};
use crate::local::log_of;
use crate::{Cluster, Exit, Launch, Local, LogLine, Signal};

/// The log is polled, since a plain file gives no notice when it grows.
const LOG_POLL: Duration = Duration::from_millis(100);
/// The longest that `Follow` waits. An answer without news still shows that the link works.
const FOLLOW_LIMIT: Duration = Duration::from_secs(5);
/// The most bytes that a log line's time and stream add to its text.
const LINE_BYTES: usize = 80;
/// The files in which cgroups v1 and v2 count their OOM kills.
const MEMORY_EVENTS: [&str; 2] =
    ["/sys/fs/cgroup/memory/memory.oom_control", "/sys/fs/cgroup/memory.events"];

pub(super) struct Agent {
    pub(super) dir: JobDir,
    pub(super) id: ContainerId,
    pub(super) local: Local,
    is_launched: Cell<bool>,
    is_evicted: Cell<bool>,
    /// The container's process id, or why it did not start.
    start: watch::Sender<Option<Result<u32, Exit>>>,
    pub(super) exit: watch::Sender<Option<Exit>>,
}

impl Agent {
    pub(super) fn new(dir: &JobDir, id: ContainerId) -> io::Result<Self> {
        Ok(Self {
            dir: dir.clone(),
            id,
            local: Local::of(dir)?,
            is_launched: Default::default(),
            is_evicted: Default::default(),
            start: Default::default(),
            exit: Default::default(),
        })
    }

    /// Copies the container's output to standard output, for Kubernetes' own logs.
    pub(super) async fn echo(self: Rc<Self>) {
        let Ok(mut log) = JournalReader::recent(&log_of(&self.dir.containers(), &self.id), 0)
        else {
            return;
        };
        loop {
            for LogLine { text, .. } in take_chunk(iter::from_fn(|| log.read())) {
                // Standard output may have no reader.
                let _ = writeln!(io::stdout(), "{text}");
            }
            sleep(LOG_POLL).await;
        }
    }

    /// Handles an eviction. Returns once the container has ended, with whether it was running.
    pub(super) async fn evict(&self) -> bool {
        if self.exit.borrow().is_some() {
            return false;
        }
        self.is_evicted.set(true);
        if !self.is_launched.replace(true) {
            self.start.send_replace(Some(Err(Exit::Lost)));
            return false;
        }
        // A server is stopped by the master instead, once other servers have its shards.
        if self.id.group != SERVERS && self.started().await.is_ok() {
            self.local.signal(&self.local.latest(&self.id), Signal::Terminate);
        }
        self.exit.subscribe().wait_for(Option::is_some).await.is_ok()
    }

    async fn started(&self) -> Result<u32, Exit> {
        let mut start = self.start.subscribe();
        let start = start.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        start.unwrap_or(Err(Exit::Lost))
    }

    async fn run(self: Rc<Self>, which: LaunchId, mut launch: Launch) {
        launch.files = None;
        // The pod's own variable names the node that it is really on.
        launch.env.remove(var::NODE);
        launch.env.insert(var::FILES.into(), layout::FILES.into());
        let start = async {
            files::unpack(&layout::folder_archive(&self.dir), Path::new(layout::FOLDER)).await?;
            files::unpack(
                &layout::files_archive(&self.dir, &self.id.group),
                Path::new(layout::FILES),
            )
            .await?;
            remove_folder(&self.dir.archives())?;
            self.local.launch(&which, &launch).await
        };
        let start = start.await.map_err(|error| Exit::NotStarted(error.to_string()));
        self.start.send_replace(Some(start.clone()));
        let exit = match start {
            Ok(_) => self.local.wait(&which).await,
            Err(exit) => exit,
        };
        let exceeded =
            launch.memory_limit.filter(|_| !exit.is_success() && has_run_out_of_memory());
        self.exit.send_replace(Some(exceeded.map_or(exit, |limit| Exit::OutOfMemory { limit })));
    }

    fn set_secret(&self, name: &str, value: &[u8]) -> io::Result<()> {
        let secrets = self.dir.secrets();
        Secrets::check(name, value, &[]).map_err(io::Error::other)?;
        if secrets.get(name).as_deref() == Some(value) { Ok(()) } else { secrets.set(name, value) }
    }
}

fn has_run_out_of_memory() -> bool {
    let mut events = MEMORY_EVENTS.iter().filter_map(|path| fs::read_to_string(path).ok());
    events.any(|it| {
        it.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|kills| kills != "0")
    })
}

fn take_chunk(mut lines: impl Iterator<Item = LogLine>) -> Vec<LogLine> {
    let mut bytes = 0;
    let next = || {
        (bytes < CHUNK_BYTES)
            .then(|| lines.next())?
            .inspect(|it| bytes += it.text.len() + LINE_BYTES)
    };
    iter::from_fn(next).collect()
}

/// Refuses a path outside the volume and the scratch folder. Nothing else in a pod is the job's.
fn allowed(path: &Path) -> io::Result<&Path> {
    let is_below = |root: &&str| path.strip_prefix(root).is_ok_and(files::leads_down);
    match [VOLUME, layout::SCRATCH].iter().any(is_below) {
        true => Ok(path),
        false => {
            Err(io::Error::other(format!("{} is not a plain path below {VOLUME}", path.display())))
        }
    }
}

fn json(answer: impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&answer)?)
}

pub(super) struct Connection {
    agent: Rc<Agent>,
    log: RefCell<JournalReader>,
}

impl Connection {
    pub(super) fn new(agent: Rc<Agent>) -> Self {
        Self { log: JournalReader::new(&log_of(&agent.dir.containers(), &agent.id)).into(), agent }
    }

    async fn follow(&self, after: &str, knows_of_eviction: bool) -> Output {
        let (agent, began) = (&self.agent, Instant::now());
        loop {
            // The exit is read before the log, so that no line can come after it.
            let mut exits = agent.exit.subscribe();
            let (exit, is_evicted) = (exits.borrow().clone(), agent.is_evicted.get());
            let all = iter::from_fn(|| self.log.borrow_mut().read::<LogLine>());
            let lines = take_chunk(all.filter(|line| *line.time > *after));
            let is_news = !lines.is_empty() || exit.is_some() || is_evicted != knows_of_eviction;
            if is_news || began.elapsed() >= FOLLOW_LIMIT {
                return Output { exit: exit.filter(|_| lines.is_empty()), lines, is_evicted };
            }
            drop(timeout(LOG_POLL, exits.changed()).await);
        }
    }

    async fn answer(&self, call: Call, data: &[u8]) -> io::Result<Vec<u8>> {
        let Agent { dir, id, local, .. } = &*self.agent;
        match call {
            Call::Look => {
                let (usage, exit) =
                    (local.usage().await.remove(id), self.agent.exit.borrow().clone());
                // A job that seems lost is deleted, so an I/O error must not read as "no job".
                let has_job = dir.job_file().try_exists().map_err(at_path(&dir.job_file()))?;
                json(AgentStatus { has_job, address: dir.master_address(), usage, exit })
            }
            Call::Write { path, offset, is_last } => {
                json(files::write(allowed(&path)?, offset, data.to_vec(), is_last).await?)
            }
            Call::Read { path, offset } => files::read(allowed(&path)?, offset).await,
            Call::List(folder) => json(files::list(allowed(&folder)?).await?),
            Call::Create(folder) => {
                json(files::at(allowed(&folder)?, |it| fs::create_dir_all(it)).await?)
            }
            Call::Remove(folder) => json(files::at(allowed(&folder)?, remove_folder).await?),
            Call::Secret(name) => json(self.agent.set_secret(&name, data)?),
            Call::Retain { secrets, plugins } => {
                for name in dir.secrets().names().iter().filter(|it| !secrets.contains(it)) {
                    dir.secrets().remove(name)?;
                }
                let present = files::list(&dir.plugins()).await?;
                let mut unused = present.keys().filter(|it| !plugins.contains(it));
                json(unused.try_for_each(|name| fs::remove_file(dir.plugins().join(name)))?)
            }
            Call::Launch(which, launch) => {
                if !self.agent.is_launched.replace(true) {
                    spawn_local(self.agent.clone().run(which, *launch));
                }
                json(self.agent.started().await)
            }
            Call::Signal(signal) => {
                local.signal(&local.latest(id), signal);
                json(())
            }
            Call::Follow { after, knows_of_eviction } => {
                json(self.follow(&after, knows_of_eviction).await)
            }
        }
    }
}

impl PodService for Connection {
    type Call = Call;

    async fn ask(&self, call: Call, data: &[u8]) -> Result<Vec<u8>, Refusal> {
        self.answer(call, data).await.map_err(|error| Refusal::Failed(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_own_folders_can_be_reached() {
        for path in ["/volume", "/volume/a/b", "/sateen/folder"] {
            assert!(allowed(Path::new(path)).is_ok(), "{path}");
        }
        for path in ["/etc/passwd", "/volume/../etc", "/volumes", "volume/a", "/run/sateen/master"]
        {
            assert!(allowed(Path::new(path)).is_err(), "{path}");
        }
    }
}
