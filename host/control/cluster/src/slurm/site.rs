//! A job on Slurm, as the user's commands start and reach it. They share its folder, and call its
//! master and the master's task directly.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use sateen_coord::trees;
use sateen_job_folder::{JobDir, reserve};
use sateen_model::{Backoff, Command, ContainerId, Error, LaunchId, Node, Refusal};
use sateen_spec::{MASTER, SERVERS};
use sateen_status::{JobState, Status};
use sateen_wire::{CallError, MasterStub};
use tokio::time::{Instant, sleep, timeout};

use super::Submission;
use super::queue::{self, LEAST_AGE, Queue, Submitted};
use super::task::{Record, TaskLink};
use crate::certificates::make_certificates;
use crate::site::{Result, ask_for_status};
use crate::{Launcher, Local, NewRun, Site, ToMaster};

/// The pause between two looks at the job's folder, or two attempts to reach the master.
const RETRY: Duration = Duration::from_millis(50);
/// The longest pause between two questions to Slurm about a master that does not answer.
const LATEST_POLL: Duration = Duration::from_secs(30);
/// `run` waits this long for the master, and then leaves it to the queue.
const START_LIMIT: Duration = Duration::from_secs(15);
/// The time limit for the master's task to answer, before Slurm is asked about it.
const LOOK_LIMIT: Duration = Duration::from_secs(3);
/// The time limit for cancelled jobs to leave the queue. Slurm gives each 30 s by default.
const LEAVE_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct SlurmSite {
    queue: Queue,
    local: Local,
    /// Since when the master's task has not answered.
    away_since: Cell<Option<Instant>>,
    /// When this command last submitted a master.
    submitted: Cell<Option<Instant>>,
}

enum MasterTask {
    Running(TaskLink),
    /// It waits in the queue or does not answer, for this reason.
    Away(String),
    /// It has ended as these words say.
    Gone(String),
}

/// The master's task has no number of its own.
fn master() -> LaunchId {
    LaunchId { id: ContainerId::new(MASTER, 0), launch: 0 }
}

impl SlurmSite {
    fn new(dir: &JobDir, submission: Submission) -> io::Result<Self> {
        let (away_since, submitted) = Default::default();
        Ok(Self {
            queue: Queue::new(dir, submission),
            local: Local::of(dir)?,
            away_since,
            submitted,
        })
    }

    /// `None` if nothing of the job is on Slurm.
    pub(crate) fn open(dir: &JobDir) -> io::Result<Option<Self>> {
        match Submission::read(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            submission => Self::new(dir, submission?).map(Some),
        }
    }

    /// Checks that Slurm would take the tasks of each group. Changes nothing.
    pub(crate) async fn prepare(NewRun { dir, stored, .. }: &NewRun<'_>) -> Result<Self> {
        let (job, site) = (&stored.job, Self::new(dir, Submission::new(&stored.job))?);
        let submission = &site.queue.submission;
        if let Some(id) = &submission.allocation {
            let listing = site.queue.try_listing(LEAST_AGE).await?;
            let together = job.all_groups().filter(|it| it.trainer || it.name == SERVERS);
            let asks = together.filter(|it| !it.attached);
            let millicpus = asks.map(|it| it.needs.resources.millicpus * u64::from(it.instances));
            let needed = millicpus.sum::<u64>().div_ceil(1000);
            return match listing.allocation.as_ref().filter(|it| it.runs()).map(|it| it.cpus) {
                Some(cpus) if cpus >= needed => Ok(site),
                Some(cpus) => Err(Error::bad_input(format!(
                    "the servers and the trainers need {needed} CPUs, and the allocation {id} has \
                     {cpus}; ask Slurm for more, or give them lower `cpus`"
                ))),
                None => Err(Error::bad_input(format!(
                    "SLURM_JOB_ID names the allocation {id}, which does not run; unset it"
                ))),
            };
        }
        for group in
            job.all_groups().filter(|it| !it.attached).map(|it| it.name).chain([MASTER.into()])
        {
            let mut test = queue::command("sbatch");
            test.args(submission.options(job, &group)).args(["--test-only", "--wrap=true"]);
            queue::output(&mut test).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidInput => Error::bad_input(format!(
                    "Slurm refuses `{group}`: {error}; `[cluster]` and `[cluster.groups.{group}]` say what it asks for"
                )),
                _ => error.into(),
            })?;
        }
        Ok(site)
    }

    fn dir(&self) -> &JobDir {
        &self.queue.dir
    }

    /// Whether the job's folder is still this run's, and not yet cleared.
    fn is_current(&self) -> bool {
        Submission::read(self.dir()).is_ok_and(|it| it == self.queue.submission)
    }

    async fn master_task(&self) -> Result<MasterTask> {
        let record = Record::read(&self.local, &master());
        let end = record.as_ref().and_then(|record| record.end.as_ref());
        if !self.is_current() || (end.is_some() && self.dir().has_ended()) {
            return Ok(MasterTask::Gone("has ended".into()));
        }
        let mut why = "its task is starting".to_owned();
        if let Some(record) = record.as_ref().filter(|_| end.is_none()) {
            let credentials = self.dir().credentials()?;
            match timeout(LOOK_LIMIT, TaskLink::connect(&master(), record, &credentials)).await {
                Ok(Ok(link)) => {
                    self.away_since.set(None);
                    return Ok(MasterTask::Running(link));
                }
                _ => why = format!("its task at {} does not answer", record.address),
            }
        }
        let since = self.away_since.get().unwrap_or_else(Instant::now);
        self.away_since.set(Some(since));
        let listing = self.queue.try_listing((since.elapsed() / 2).min(LATEST_POLL)).await?;
        // A step is listed only once it runs.
        let is_new = self.submitted.get().is_some_and(|at| listing.taken < at + START_LIMIT);
        Ok(match (listing.of(&master()), end) {
            (Some(entry), _) if entry.state == "PENDING" => MasterTask::Away(entry.delay()),
            (Some(entry), _) if entry.fate().is_none() => MasterTask::Away(why),
            (None, _) if is_new && record.is_none() => MasterTask::Away(why),
            (_, Some(end)) if !end.was_cut_short => MasterTask::Gone(end.exit.to_string()),
            (Some(entry), _) if record.is_none() && entry.state == "FAILED" => {
                MasterTask::Gone(format!("could not be started: {}", self.why_not_started()))
            }
            (entry, _) => {
                MasterTask::Gone(entry.and_then(|it| it.fate()).unwrap_or("is gone".into()))
            }
        })
    }

    fn why_not_started(&self) -> String {
        let unshared = || {
            format!(
                "Slurm's nodes must share {}, and the `sateen` binary",
                self.dir().home().display()
            )
        };
        self.queue.last_words(&master()).unwrap_or_else(unshared)
    }

    /// Submits a master, and returns once its task runs. One that has to wait is left to the queue.
    async fn submit_master(&self, extra: &[&str], warn: &dyn Fn(String)) -> Result {
        let job = self.dir().stored_job()?.job;
        let mut submitted = self.queue.submit(&job, &master(), None, extra).await?;
        let began = Instant::now();
        self.submitted.set(Some(began));
        self.away_since.set(None);
        let failed = |how: String| Err(Error::failed(format!("the master {how}")));
        while Record::read(&self.local, &master()).is_none_or(|it| it.end.is_some())
            && !self.dir().has_ended()
        {
            sleep(RETRY).await;
            if let Submitted::Step(srun) = &mut submitted {
                if srun.try_wait()?.is_some() && !self.dir().has_ended() {
                    return failed(format!("could not be started: {}", self.why_not_started()));
                }
            } else if began.elapsed() > 2 * LEAST_AGE {
                match self.master_task().await? {
                    MasterTask::Gone(how) if !self.dir().has_ended() => return failed(how),
                    MasterTask::Away(why) if began.elapsed() > START_LIMIT => {
                        warn(format!("the master has not started yet: {why}"));
                        break;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Cancels the run's `chosen` tasks, and returns when none of them is in the queue.
    async fn cancel(&self, chosen: impl Fn(&LaunchId) -> bool) -> Result {
        let (began, mut backoff) = (Instant::now(), Backoff::from_millis(100, 5000));
        loop {
            let listing = self.queue.try_listing(Duration::ZERO).await?;
            let left = Vec::from_iter(listing.unended().filter(|it| chosen(&it.0)).map(|it| &it.1));
            match left.first() {
                None => return Ok(()),
                Some(entry) if began.elapsed() > LEAVE_LIMIT => {
                    return Err(Error::failed(format!(
                        "Slurm's job {} is still {}",
                        entry.id, entry.state
                    )));
                }
                Some(_) => {}
            }
            self.queue
                .cancel(left.iter().filter(|it| !it.is_completing()).map(|it| &*it.id))
                .await?;
            sleep(backoff.pause()).await;
        }
    }

    async fn has_servers(&self) -> Result<bool> {
        let listing = self.queue.try_listing(Duration::ZERO).await?;
        Ok(listing.unended().any(|(which, entry)| which.id.group == SERVERS && entry.runs()))
    }
}

#[async_trait(?Send)]
impl Launcher for SlurmSite {
    fn furnish(&self, run: &NewRun<'_>) -> io::Result<Vec<Node>> {
        run.furnish_shared_folder()?;
        make_certificates(run.dir)?;
        self.queue.submission.write(run.dir).map(|()| Vec::new())
    }

    async fn start(self: Box<Self>, run: &NewRun<'_>, lock: File) -> Result<Box<dyn Site>> {
        let submitted = self.submit_master(&[], run.warn).await;
        drop(lock);
        if let Err(error) = submitted {
            let mut status = self.dir().status()?;
            status.give_up(JobState::Failed, Some(error.to_string()));
            self.dir().set_status(&status)?;
            return self.clear(true, run.warn).await.and(Err(error));
        }
        while self.dir().master_address().is_none()
            && !self.dir().has_ended()
            && matches!(self.master_task().await?, MasterTask::Running(_))
        {
            sleep(RETRY).await;
        }
        Ok(self)
    }
}

#[async_trait(?Send)]
impl Site for SlurmSite {
    async fn goes_on(&self) -> Result<bool> {
        Ok(!matches!(self.master_task().await?, MasterTask::Gone(_)))
    }

    /// It outlasts a controller that is away, since training does too.
    async fn ended(&self) -> Result {
        loop {
            match self.master_task().await {
                Ok(MasterTask::Gone(_)) => return Ok(()),
                Ok(MasterTask::Running(link)) => drop(link.wait().await),
                Ok(MasterTask::Away(_)) => {}
                Err(_) => sleep(LATEST_POLL).await,
            }
            sleep(RETRY).await;
        }
    }

    async fn connect(&self) -> std::result::Result<MasterStub, CallError> {
        loop {
            let error = match MasterStub::connect_to_command(self.dir()).await {
                Err(error @ (CallError::Lost(_) | CallError::Refused(Refusal::Failed(_)))) => error,
                outcome => return outcome,
            };
            if self.dir().has_ended() || !self.goes_on().await.unwrap_or(true) {
                return Err(error);
            }
            sleep(RETRY).await;
        }
    }

    async fn status(&self) -> Result<Status> {
        if matches!(self.master_task().await?, MasterTask::Running(_))
            && let Some(status) = ask_for_status(self).await?
        {
            return Ok(status);
        }
        // In this order, because a master records the job's end before it exits.
        let (task, mut status) = (self.master_task().await?, self.dir().status()?);
        let name = self.dir().name();
        match task {
            _ if status.state.is_final() => return Ok(status),
            MasterTask::Running(_) => status.lose_master(
                true,
                format!("the master does not answer; see `sateen logs {name} {MASTER}`"),
            ),
            MasterTask::Away(why) => status.lose_master(true, format!("the master is away: {why}")),
            MasterTask::Gone(how) => {
                let reason = format!(
                    "nothing supervises the job: its master {how}; `sateen stop {name}` saves and ends what is left"
                );
                status.lose_master(false, reason);
                status.state = JobState::Failed;
            }
        }
        status.master.node = "-".into();
        Ok(status)
    }

    async fn command<'a>(&self, command: Command, to_master: &ToMaster<'a>) -> Result<String> {
        if matches!(command, Command::Stop { .. }) && Record::read(&self.local, &master()).is_none()
        {
            // The master still waits in the queue, so there is nothing to save.
            self.cancel(|_| true).await?;
            return self.clear(true, &drop).await.map(|()| String::new());
        }
        reserve::release_if_full(self.dir());
        to_master(command).await
    }

    async fn rescue(&self, stop: LocalBoxFuture<'_, Result>) -> Result {
        if self.dir().has_ended() || self.goes_on().await? {
            return Ok(());
        }
        if !self.has_servers().await? {
            return self.clear(false, &drop).await;
        }
        reserve::release_if_full(self.dir());
        self.submit_master(&["--rescue"], &drop).await?;
        stop.await?;
        match self.dir().has_ended() {
            true => Ok(()),
            false => Err(Error::failed(format!(
                "no master could save the model, so the servers run on; see `sateen logs {0} {MASTER}`. \
                 `sateen stop {0} --force` would kill the job, without a checkpoint",
                self.dir().name()
            ))),
        }
    }

    async fn kill_masters(&self) {
        // The servers go first, or the master would begin to save. `clear` reports any failure.
        let _ = self.cancel(|which| which.id.group != MASTER).await;
        let _ = self.cancel(|_| true).await;
    }

    async fn collect(&self, warn: &dyn Fn(String)) -> Result {
        let is_over = self.dir().has_ended() || !self.has_servers().await?;
        if is_over { self.clear(false, warn).await } else { Ok(()) }
    }

    async fn clear(&self, force: bool, warn: &dyn Fn(String)) -> Result {
        let (dir, task) = (self.dir(), self.master_task().await?);
        self.cancel(|_| true).await?;
        let _alone = dir.lock()?;
        if !self.is_current() {
            return Ok(());
        }
        let _ = (fs::remove_file(dir.address_file()), dir.remove_staging());
        reserve::release(dir);
        trees::remove(dir).await.unwrap_or_else(|error| warn(error.to_string()));
        let mut status = dir.status()?;
        match task {
            _ if status.state.is_final() => {}
            MasterTask::Gone(how) if !force => {
                status.give_up(JobState::Failed, Some(format!("its master {how}")))
            }
            _ => status.give_up(JobState::Stopped, None),
        }
        dir.set_status(&status)?;
        Ok(fs::remove_file(Submission::file(dir))?)
    }
}
