//! A job on Kubernetes, as the commands see it from outside.
//!
//! Its folder is with its master. The one on the user's machine has the credentials, and copies of what
//! commands have read. Once the job has ended, it gets all the rest, and the cluster keeps nothing.

mod collection;
mod departure;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sateen_cluster::kubernetes::{self, Outside, Whereabouts};
use sateen_cluster::pod::{Link, Outlook, layout};
use sateen_params::checkpoint::Pending;
use sateen_sandbox::Plugin;
use sateen_spec::{JobDir, MASTER, Role, VOLUME, read_versioned};
use sateen_wire::{CallError, Command, MasterStub};
use tokio::time::{Instant, sleep, timeout};

use crate::control::has_ended;
use crate::stopping::ASK_EVERY;
use crate::{Control, Error, JobState, Status};
use collection::remove_older;
pub(crate) use departure::Departure;

/// Nothing tells a command when the master's pod comes, or the job ends.
const POLL: Duration = Duration::from_millis(250);
/// A pod that does not answer by then is looked up.
const LOOK_LIMIT: Duration = Duration::from_secs(10);
/// For the API server to come back, or the master's pod.
const OUTAGE_LIMIT: Duration = Duration::from_secs(300);

pub(crate) struct Remote {
    outside: Outside,
    dir: JobDir,
    /// The job's folder in its pods.
    theirs: JobDir,
    link: RefCell<Option<Link>>,
}

enum Standing {
    Supervised(Link, Outlook),
    /// The master's pod does not answer, for this reason.
    Away(String),
    /// The master has recorded the job's end.
    Ended(Link),
    /// No master can go on with it. With the reason.
    Lost(&'static str),
    /// The user's folder has all that there is.
    Collected,
}

impl Standing {
    fn goes_on(&self) -> bool {
        matches!(self, Self::Supervised(..) | Self::Away(_))
    }

    fn link(&self) -> Option<&Link> {
        if let Self::Supervised(link, _) | Self::Ended(link) = self { Some(link) } else { None }
    }
}

impl From<kubernetes::Error> for Error {
    fn from(error: kubernetes::Error) -> Self {
        Self::failed(error)
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::failed(error)
    }
}

impl Remote {
    fn new(outside: Outside, dir: &JobDir) -> Result<Self, Error> {
        Ok(Self {
            theirs: outside.deployment.dir()?,
            outside,
            dir: dir.clone(),
            link: RefCell::default(),
        })
    }

    /// `None` if nothing of the job is on Kubernetes.
    pub(crate) async fn open(dir: &JobDir) -> Result<Option<Self>, Error> {
        match read_versioned(&dir.deployment_file()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            deployment => {
                Self::new(Outside::open(deployment?).await.map_err(way_out(dir))?, dir).map(Some)
            }
        }
    }

    async fn look(&self) -> Result<(Link, Outlook), CallError> {
        let look = async {
            let known = self.link.borrow().clone();
            let credentials =
                || self.dir.master_credentials().map_err(|it| CallError::Lost(it.to_string()));
            let link = match known {
                Some(link) => link,
                None => self.outside.link(&credentials()?).await?,
            };
            let outlook = link.look().await?;
            self.link.replace(Some(link.clone()));
            Ok((link, outlook))
        };
        let late = CallError::Lost("its pod does not answer".into());
        timeout(LOOK_LIMIT, look).await.unwrap_or(Err(late)).inspect_err(|_| drop(self.link.take()))
    }

    /// Locked by `sateen run` until the master's pod has the job.
    fn start_lock(dir: &JobDir) -> PathBuf {
        dir.run().join("starting")
    }

    fn is_starting(&self) -> bool {
        File::open(Self::start_lock(&self.dir)).is_ok_and(|lock| {
            matches!(lock.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock))
        })
    }

    async fn standing(&self) -> Result<Standing, Error> {
        let is_collected =
            || has_ended(&self.dir) || matches!(self.dir.deployment_file().try_exists(), Ok(false));
        if is_collected() {
            return Ok(Standing::Collected);
        }
        if self.is_starting() {
            return Ok(Standing::Away("the job is being sent to it".into()));
        }
        let standing = match self.look().await {
            Ok((_, Outlook { has_job: false, .. })) => Standing::Lost(
                "its state was lost with its master's pod; with `cluster.volume` it would have gone on",
            ),
            Ok((link, Outlook { exit: Some(exit), .. })) if exit.is_success() => {
                Standing::Ended(link)
            }
            Ok((link, outlook)) => Standing::Supervised(link, outlook),
            Err(error) => match self.outside.whereabouts().await.map_err(way_out(&self.dir))? {
                Whereabouts::Running => Standing::Away(error.to_string()),
                Whereabouts::Coming(why) | Whereabouts::Stuck(why) => Standing::Away(why),
                Whereabouts::Gone => Standing::Lost("it was deleted from the cluster"),
            },
        };
        // Another command may be what has deleted it.
        Ok(if is_collected() { Standing::Collected } else { standing })
    }

    /// Asks until `probe` has an answer. It outlasts trouble with the API server, once that has answered.
    async fn until<T>(
        &self,
        probe: impl AsyncFn(Standing) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let mut answered = None;
        loop {
            match self.standing().await {
                Err(error) if answered.is_none_or(|at: Instant| at.elapsed() > OUTAGE_LIMIT) => {
                    return Err(error);
                }
                Err(_) => {}
                Ok(standing) => match probe(standing).await? {
                    Some(answer) => return Ok(answer),
                    None => answered = Some(Instant::now()),
                },
            }
            sleep(POLL).await;
        }
    }

    /// Does `work`, and again while it is the connection that fails.
    async fn with_link<T>(
        &self,
        work: impl AsyncFn(&Link) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        let (trouble, name) = (Cell::new(None), self.dir.name());
        let may_wait = || {
            trouble.set(trouble.get().or(Some(Instant::now())));
            trouble.get().is_some_and(|since| since.elapsed() < OUTAGE_LIMIT)
        };
        self.until(async |standing| match (standing.link(), &standing) {
            (Some(link), _) => match work(link).await {
                Err(CallError::Lost(_)) if may_wait() => Ok(None),
                outcome => Ok(Some(outcome?)),
            },
            (_, Standing::Away(_)) if may_wait() => Ok(None),
            (_, Standing::Away(why)) => {
                Err(Error::failed(format!("the master of `{name}` is away: {why}")))
            }
            _ => Err(Error::failed(format!("the job `{name}` is not running"))),
        })
        .await
    }

    pub(crate) async fn goes_on(&self) -> Result<bool, Error> {
        Ok(self.standing().await?.goes_on())
    }

    pub(crate) async fn ended(&self) -> Result<(), Error> {
        self.until(async |standing| Ok((!standing.goes_on()).then_some(()))).await
    }

    async fn connect(&self, outlook: &Outlook) -> Option<MasterStub> {
        let port = outlook.address.as_ref()?.parse::<SocketAddr>().ok()?.port();
        MasterStub::over(self.outside.tunnel(port).await.ok()?, &self.dir).await.ok()
    }

    /// Connects to the master, and waits while there is hope of one.
    pub(crate) async fn reach(&self) -> Result<MasterStub, Error> {
        self.until(async |standing| match standing {
            Standing::Supervised(_, outlook) => Ok(self.connect(&outlook).await),
            Standing::Away(_) => Ok(None),
            _ => Err(Error::failed(format!("the job `{}` is not running", self.dir.name()))),
        })
        .await
    }

    /// The last that a master recorded, or else that a command saw.
    async fn recorded_status(&self, link: Option<&Link>) -> Result<Status, Error> {
        let copy = tempfile::tempdir_in(self.dir.root())?;
        let copy = copy.path().join("status");
        match link {
            Some(link) => link.fetch(&self.theirs.status_file(), &copy).await?,
            None => return Ok(read_versioned(&self.dir.status_file())?),
        }
        Ok(read_versioned(&copy)?)
    }

    pub(crate) async fn status(&self) -> Result<Status, Error> {
        let mut standing = self.standing().await?;
        if let Standing::Supervised(_, outlook) = &standing {
            let ask = async { self.connect(outlook).await?.status().await.ok() };
            if let Ok(Some(json)) = timeout(LOOK_LIMIT, ask).await {
                let status = serde_json::from_str(&json).map_err(Error::failed)?;
                // Without it, a later command only has an older one to show.
                let _ = self.remember(&status).await;
                return Ok(status);
            }
            standing = self.standing().await?;
        }
        let mut status = match self.recorded_status(standing.link()).await {
            Ok(status) => status,
            Err(_) => self.recorded_status(None).await?,
        };
        if !status.state.is_final() {
            without_master(&mut status, &standing);
        }
        Ok(status)
    }

    /// Carries out a command that names something on the user's machine, with `pass_on` for the master's part.
    pub(crate) async fn command(
        &self,
        command: &Command,
        pass_on: impl AsyncFn(&Command) -> Result<String, Error>,
    ) -> Result<String, Error> {
        match command {
            Command::Save(folder) if !folder.starts_with(VOLUME) => {
                let pending = Pending::begin(folder).map_err(Error::failed)?;
                let copies = layout::checkpoints(self.dir.name()).with_file_name("copies");
                let (saved, copies) = match pass_on(&Command::Save(copies.clone())).await {
                    Ok(saved) => (PathBuf::from(saved), copies),
                    // The volume may be full, which would be a good reason to save elsewhere.
                    Err(error) => {
                        let saved = pass_on(&Command::Save(layout::COPIES.into())).await;
                        (saved.map_err(|_| error)?.into(), layout::COPIES.into())
                    }
                };
                let copy = self.copy_checkpoint(&saved, pending).await?;
                // The last stays, since the job may have to go back to it. What else does goes with the next.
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
                let answer = pass_on(&Command::Swap(sent)).await;
                if let Ok((link, _)) = self.look().await {
                    // What stays goes with the job.
                    let _ = link.remove(&folder).await;
                }
                answer
            }
            _ => pass_on(command).await,
        }
    }

    /// The job's own folder of them, on the volume.
    fn checkpoints(&self) -> Result<PathBuf, Error> {
        let own = self.dir.stored_job()?.job.checkpoints.dir.filter(|it| it.starts_with(VOLUME));
        Ok(own.unwrap_or_else(|| layout::checkpoints(self.dir.name())))
    }

    /// Returns when the job has ended. It asks again and again, so that a master that goes away shows.
    pub(crate) async fn ask_to_stop(&self, control: &Control, force: bool) -> Result<(), Error> {
        loop {
            if let Err(error) = control.command(&Command::Stop { force }).await {
                return if self.goes_on().await? { Err(error) } else { Ok(()) };
            }
            if let Ok(ended) = timeout(ASK_EVERY, self.ended()).await {
                return ended;
            }
        }
    }
}

/// Or a cluster that was torn down would hold the job's name for ever.
fn way_out(dir: &JobDir) -> impl Fn(kubernetes::Error) -> Error {
    move |error| {
        let file = dir.deployment_file();
        Error::failed(format!(
            "{error}. If the job's cluster is gone for good, remove {}",
            file.display()
        ))
    }
}

/// Brings the last status that a master recorded up to date.
fn without_master(status: &mut Status, standing: &Standing) {
    let reason = match standing {
        Standing::Away(why) => format!("the master is away: {why}"),
        Standing::Lost(why) => (*why).into(),
        _ => format!("the master does not answer; see `sateen logs {} {MASTER}`", status.name),
    };
    status.lose_master(standing.goes_on(), reason);
    status.master.node = "-".into();
    if let Standing::Lost(why) = standing {
        status.give_up(JobState::Failed, Some((*why).into()));
    }
}
