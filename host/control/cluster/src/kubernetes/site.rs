//! A job on Kubernetes, as the commands see it from outside.
//!
//! The job's folder is in the master's pod. The user's copy has the credentials, and whatever
//! commands have read. Once the job has ended, it gets the rest, and the cluster keeps nothing.

mod collection;
pub(crate) mod launcher;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use sateen_checkpoint::Pending;
use sateen_job_folder::{JobDir, read_versioned};
use sateen_model::{Command, ContainerId, Error, Refusal, Role};
use sateen_sandbox::Plugin;
use sateen_spec::{MASTER, VOLUME};
use sateen_status::{JobState, Status};
use sateen_wire::{CallError, MasterStub};
use tokio::time::{Instant, sleep, timeout};

use super::agent::{AgentLink, AgentStatus};
use super::objects::{JobObjects, MasterPod};
use super::{api, layout};
use crate::{Site, ToMaster};
use collection::remove_older;

/// The polling interval. Nothing tells a command when the master's pod starts or the job ends.
const POLL: Duration = Duration::from_millis(250);
/// The time limit for the master's pod to answer. After that, the API server is asked about it.
const LOOK_LIMIT: Duration = Duration::from_secs(10);
/// How long to wait for the API server or the master's pod to come back.
const OUTAGE_LIMIT: Duration = Duration::from_secs(300);

pub(crate) struct KubernetesSite {
    objects: JobObjects,
    dir: JobDir,
    /// The job's folder in its pods.
    theirs: JobDir,
    link: RefCell<Option<AgentLink>>,
}

enum RemoteState {
    Supervised(AgentLink, AgentStatus),
    /// The master's pod does not answer, for this reason.
    Away(String),
    /// The master has recorded the job's end.
    Ended(AgentLink),
    /// No master can continue the job, for this reason.
    Lost(&'static str),
    /// Everything that the job left has been copied to the user's folder.
    Collected,
}

impl RemoteState {
    fn goes_on(&self) -> bool {
        matches!(self, Self::Supervised(..) | Self::Away(_))
    }

    fn link(&self) -> Option<&AgentLink> {
        if let Self::Supervised(link, _) | Self::Ended(link) = self { Some(link) } else { None }
    }
}

impl From<api::Error> for Error {
    fn from(error: api::Error) -> Self {
        Self::failed(error)
    }
}

impl KubernetesSite {
    fn new(objects: JobObjects, dir: &JobDir) -> Result<Self, Error> {
        Ok(Self {
            theirs: objects.deployment.dir()?,
            objects,
            dir: dir.clone(),
            link: RefCell::default(),
        })
    }

    /// `None` if nothing of the job is on Kubernetes.
    pub(crate) async fn open(dir: &JobDir) -> Result<Option<Self>, Error> {
        match read_versioned(&dir.deployment_file()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            deployment => {
                Self::new(JobObjects::open(deployment?).await.map_err(with_removal_hint(dir))?, dir)
                    .map(Some)
            }
        }
    }

    async fn look(&self) -> Result<(AgentLink, AgentStatus), CallError> {
        let look = async {
            let known = self.link.borrow().clone();
            let credentials =
                || self.dir.master_credentials().map_err(|it| CallError::Lost(it.to_string()));
            let link = match known {
                Some(link) => link,
                None => self.objects.link(&credentials()?).await?,
            };
            let reported = link.look().await?;
            self.link.replace(Some(link.clone()));
            Ok((link, reported))
        };
        let late = CallError::Lost("its pod does not answer".into());
        timeout(LOOK_LIMIT, look).await.unwrap_or(Err(late)).inspect_err(|_| drop(self.link.take()))
    }

    /// The file that `sateen run` locks until the master's pod has the job.
    fn start_lock(dir: &JobDir) -> PathBuf {
        dir.run().join("starting")
    }

    fn is_starting(&self) -> bool {
        File::open(Self::start_lock(&self.dir)).is_ok_and(|lock| {
            matches!(lock.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock))
        })
    }

    async fn state(&self) -> Result<RemoteState, Error> {
        let is_collected =
            || self.dir.has_ended() || matches!(self.dir.deployment_file().try_exists(), Ok(false));
        if is_collected() {
            return Ok(RemoteState::Collected);
        }
        if self.is_starting() {
            return Ok(RemoteState::Away("the job is being sent to it".into()));
        }
        let state = match self.look().await {
            Ok((_, AgentStatus { has_job: false, .. })) => RemoteState::Lost(
                "its state was lost with its master's pod; with `cluster.volume` it would have gone on",
            ),
            Ok((link, AgentStatus { exit: Some(exit), .. })) if exit.is_success() => {
                RemoteState::Ended(link)
            }
            Ok((link, reported)) => RemoteState::Supervised(link, reported),
            Err(error) => {
                match self.objects.master_pod().await.map_err(with_removal_hint(&self.dir))? {
                    MasterPod::Running => RemoteState::Away(error.to_string()),
                    MasterPod::Coming(why) | MasterPod::Unpulled(why) | MasterPod::Stuck(why) => {
                        RemoteState::Away(why)
                    }
                    MasterPod::Gone => RemoteState::Lost("it was deleted from the cluster"),
                }
            }
        };
        // Another command may have collected and deleted the job meanwhile.
        Ok(if is_collected() { RemoteState::Collected } else { state })
    }

    /// Polls until `probe` has an answer. After one successful poll, it rides out API outages.
    async fn until<T>(
        &self,
        probe: impl AsyncFn(RemoteState) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let mut answered = None;
        loop {
            match self.state().await {
                Err(error) if answered.is_none_or(|at: Instant| at.elapsed() > OUTAGE_LIMIT) => {
                    return Err(error);
                }
                Err(_) => {}
                Ok(state) => match probe(state).await? {
                    Some(answer) => return Ok(answer),
                    None => answered = Some(Instant::now()),
                },
            }
            sleep(POLL).await;
        }
    }

    /// Runs `work` on the master's agent, and retries while the connection fails.
    async fn with_link<T>(
        &self,
        work: impl AsyncFn(&AgentLink) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        let (trouble, name) = (Cell::new(None), self.dir.name());
        let may_wait = || {
            trouble.set(trouble.get().or(Some(Instant::now())));
            trouble.get().is_some_and(|since| since.elapsed() < OUTAGE_LIMIT)
        };
        self.until(async |state| match (state.link(), &state) {
            (Some(link), _) => match work(link).await {
                Err(CallError::Lost(_)) if may_wait() => Ok(None),
                outcome => Ok(Some(outcome?)),
            },
            (_, RemoteState::Away(_)) if may_wait() => Ok(None),
            (_, RemoteState::Away(why)) => {
                Err(Error::failed(format!("the master of `{name}` is away: {why}")))
            }
            _ => Err(Error::failed(format!("the job `{name}` is not running"))),
        })
        .await
    }

    async fn tunnel_to_master(&self, reported: &AgentStatus) -> Option<MasterStub> {
        let port = reported.address.as_ref()?.parse::<SocketAddr>().ok()?.port();
        MasterStub::over(self.objects.tunnel(port).await.ok()?, &self.dir).await.ok()
    }

    /// The last status that a master recorded, or without a `link`, the last that a command saw.
    async fn recorded_status(&self, link: Option<&AgentLink>) -> Result<Status, Error> {
        let copy = tempfile::tempdir_in(self.dir.root())?;
        let copy = copy.path().join("status");
        match link {
            Some(link) => link.fetch(&self.theirs.status_file(), &copy).await?,
            None => return Ok(self.dir.status()?),
        }
        Ok(read_versioned(&copy)?)
    }

    /// The job's checkpoint folder on the volume.
    fn checkpoints(&self) -> Result<PathBuf, Error> {
        let own = self.dir.stored_job()?.job.checkpoints.dir.filter(|it| it.starts_with(VOLUME));
        Ok(own.unwrap_or_else(|| layout::checkpoints(self.dir.name())))
    }
}

#[async_trait(?Send)]
impl Site for KubernetesSite {
    async fn goes_on(&self) -> Result<bool, Error> {
        Ok(self.state().await?.goes_on())
    }

    async fn ended(&self) -> Result<(), Error> {
        self.until(async |state| Ok((!state.goes_on()).then_some(()))).await
    }

    async fn connect(&self) -> Result<MasterStub, CallError> {
        let reached = self.until(async |state| match state {
            RemoteState::Supervised(_, reported) => Ok(self.tunnel_to_master(&reported).await),
            RemoteState::Away(_) => Ok(None),
            _ => Err(Error::failed(format!("the job `{}` is not running", self.dir.name()))),
        });
        reached.await.map_err(|error| Refusal::Failed(error.to_string()).into())
    }

    async fn refresh(
        &self,
        wanted: &dyn for<'a> Fn(&'a ContainerId) -> bool,
    ) -> Result<bool, Error> {
        let state = self.state().await?;
        let outcome = match state.link() {
            Some(link) => self.copy_journals(link, wanted).await,
            None => Ok(()),
        };
        match outcome {
            Err(CallError::Lost(_)) => Ok(true),
            outcome => Ok(outcome.map(|()| state.goes_on())?),
        }
    }

    async fn status(&self) -> Result<Status, Error> {
        let mut state = self.state().await?;
        if let RemoteState::Supervised(_, reported) = &state {
            let ask = async { self.tunnel_to_master(reported).await?.status().await.ok() };
            if let Ok(Some(json)) = timeout(LOOK_LIMIT, ask).await {
                let status = serde_json::from_str(&json).map_err(Error::failed)?;
                // If this fails, a later command merely has an older status to show.
                let _ = self.remember(&status).await;
                return Ok(status);
            }
            state = self.state().await?;
        }
        let mut status = match self.recorded_status(state.link()).await {
            Ok(status) => status,
            Err(_) => self.recorded_status(None).await?,
        };
        if !status.state.is_final() {
            without_master(&mut status, &state);
        }
        Ok(status)
    }

    async fn command<'a>(
        &self,
        command: Command,
        to_master: &ToMaster<'a>,
    ) -> Result<String, Error> {
        match &command {
            Command::Save(folder) if !folder.starts_with(VOLUME) => {
                let pending = Pending::begin(folder).map_err(Error::failed)?;
                let copies = layout::checkpoints(self.dir.name()).with_file_name("copies");
                let (saved, copies) = match to_master(Command::Save(copies.clone())).await {
                    Ok(saved) => (PathBuf::from(saved), copies),
                    // The volume may be full, which would be a good reason to save elsewhere.
                    Err(error) => {
                        let saved = to_master(Command::Save(layout::COPIES.into())).await;
                        (saved.map_err(|_| error)?.into(), layout::COPIES.into())
                    }
                };
                let copy = self.copy_checkpoint(&saved, pending).await?;
                // The newest stays, as the job may go back to it. The next save removes leftovers.
                let _ =
                    self.with_link(async |link| remove_older(link, &copies, &saved).await).await;
                Ok(copy.display().to_string())
            }
            Command::Save(folder)
                if self.dir.stored_job()?.job.kubernetes.is_some_and(|it| it.volume.is_none()) =>
            {
                Err(Error::bad_input(format!(
                    "{} is on the volume, and the job has no `cluster.volume`",
                    folder.display()
                )))
            }
            Command::Swap(swap) if Plugin::bundled(&swap.plugin).is_none() => {
                let plugin = Plugin::find(&swap.plugin, &swap.folder, &Role::ALL)
                    .map_err(Error::BadInput)?;
                let name =
                    Path::new(plugin.name()).file_name().unwrap_or_default().to_string_lossy();
                let mut sent = swap.clone();
                sent.plugin =
                    if name.ends_with(".wasm") { name.into() } else { format!("./{name}") };
                sent.folder =
                    self.theirs.run().join("incoming").join(fastrand::u64(..).to_string());
                let (own, folder) = (swap.folder.join(&swap.plugin), sent.folder.clone());
                let theirs = PathBuf::from_iter(folder.join(&sent.plugin).components());
                self.with_link(async |link| link.send(&own, &theirs).await).await?;
                let answer = to_master(Command::Swap(sent)).await;
                if let Ok((link, _)) = self.look().await {
                    // If this fails, the folder is removed with the job.
                    let _ = link.remove(&folder).await;
                }
                answer
            }
            _ => to_master(command).await,
        }
    }

    async fn collect(&self, warn: &dyn Fn(String)) -> Result<(), Error> {
        self.clear(false, warn).await
    }

    async fn clear(&self, force: bool, warn: &dyn Fn(String)) -> Result<(), Error> {
        self.collect_and_remove(force, warn).await
    }
}

/// Extends an error with how to forget the job, or a torn-down cluster would hold its name.
fn with_removal_hint(dir: &JobDir) -> impl Fn(api::Error) -> Error {
    move |error| {
        let file = dir.deployment_file();
        Error::failed(format!(
            "{error}. If the job's cluster is gone for good, remove {}",
            file.display()
        ))
    }
}

/// Updates the last recorded status for a job whose master does not answer.
fn without_master(status: &mut Status, state: &RemoteState) {
    let reason = match state {
        RemoteState::Away(why) => format!("the master is away: {why}"),
        RemoteState::Lost(why) => (*why).into(),
        _ => format!("the master does not answer; see `sateen logs {} {MASTER}`", status.name),
    };
    status.lose_master(state.goes_on(), reason);
    status.master.node = "-".into();
    if let RemoteState::Lost(why) = state {
        status.give_up(JobState::Failed, Some((*why).into()));
    }
}
