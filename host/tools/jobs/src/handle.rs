//! A job, running or finished, as the commands see it from outside.

use std::time::Duration;

use sateen_cluster::{Local, LogLine, Logs, Site, no_master_message, open_site};
use sateen_job_folder::{Home, JobDir};
use sateen_journal::JournalReader;
use sateen_model::{Command, ContainerId, Error, unknown_group, unknown_instance};
use sateen_spec::MASTER;
use sateen_wire::CallError;
use tokio::time::{sleep, timeout};

/// The time limit for an answer that waits on nothing but a server's step and the store.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// The pause between two attempts to reach a master.
const RETRY: Duration = Duration::from_millis(10);

pub struct JobHandle {
    pub(crate) dir: JobDir,
    pub site: Box<dyn Site>,
}

impl JobHandle {
    /// The job of this name under `SATEEN_HOME`.
    pub async fn named(job: &str) -> Result<Self, Error> {
        Self::open(Home::from_env()?.job(job).map_err(Error::bad_input)?).await
    }

    pub async fn open(dir: JobDir) -> Result<Self, Error> {
        Ok(Self { site: open_site(&dir).await?, dir })
    }

    /// Returns once the command has taken effect, with a line for the user. Survives a failover.
    pub async fn command(&self, command: &Command) -> Result<String, Error> {
        self.site
            .command(command.clone(), &|it| Box::pin(async move { self.tell_master(&it).await }))
            .await
    }

    async fn tell_master(&self, command: &Command) -> Result<String, Error> {
        let name = self.dir.name();
        let job = self.dir.stored_job()?.job;
        if !self.site.goes_on().await? {
            let status = self.site.status().await?;
            let known = || status.groups.keys().map(String::as_str);
            if let Some(group) = command
                .groups()
                .into_iter()
                .find(|&it| it != MASTER && !known().any(|own| own == it))
            {
                return Err(unknown_group(group, known()).into());
            }
            if !self.dir.has_ended() && job.is_local() {
                return Err(Error::failed(status.reason.unwrap_or_default()));
            }
            let last = status.checkpoint.filter(|_| matches!(command, Command::Save(_)));
            let last = last.map(|path| format!("; its last checkpoint is {}", path.display()));
            return Err(Error::failed(format!(
                "the job `{name}` is not running{}",
                last.unwrap_or_default()
            )));
        }
        let relaunch = if job.is_local() { Duration::ZERO } else { job.launch_timeout };
        let takeover = job.coordination.takeover_limit() + relaunch;
        let limit = (takeover + ANSWER_LIMIT).saturating_add(match command {
            // The servers may first have to start, and an earlier save to end.
            Command::Save(_) => job.timeout * 3,
            // The servers may have to start, or a silent one to be killed.
            Command::IssueTicket(_) | Command::RevokeTicket(_) => job.timeout,
            // As for a save, plus the time for compiling and for the servers' two phases.
            Command::Swap(swap) => job.timeout * 5 + swap.shadow.unwrap_or_default(),
            // Containers that a failed change removes again get their grace period after the limit.
            Command::Change { limit, change } => limit
                .unwrap_or_else(|| job.change_limit(&change.groups()))
                .saturating_add(job.longest_grace()),
            Command::Send { limit, .. } => *limit,
            _ => Duration::ZERO,
        });
        let request = fastrand::u64(..);
        let late =
            |_| CallError::Lost(format!("{} within {takeover:?}", no_master_message(&self.dir)));
        // Tries one master after another, until one answers.
        let ask = async {
            loop {
                let master = timeout(takeover, self.site.connect()).await.map_err(late)??;
                match master.command(request, command).await {
                    Err(CallError::Lost(_)) => sleep(RETRY).await,
                    outcome => return outcome,
                }
            }
        };
        match timeout(limit, ask).await {
            Ok(Ok(line)) => Ok(line),
            Ok(Err(CallError::Refused(refusal))) => Err(refusal.into()),
            Ok(Err(lost)) => {
                Err(Error::failed(format!("the master of `{name}` did not answer: {lost}")))
            }
            Err(_) => Err(Error::failed(format!(
                "the master of `{name}` did not answer within {limit:?}; see `sateen status {name}`"
            ))),
        }
    }

    /// Reads [`Recorded`](sateen_status::Recorded) events, oldest first.
    pub fn events(&self) -> JournalReader {
        JournalReader::new(&self.dir.events())
    }

    /// As [`Self::events`], from about the last `bytes` of the journal.
    pub fn recent_events(&self, bytes: u64) -> Result<JournalReader, Error> {
        Ok(JournalReader::recent(&self.dir.events(), bytes)?)
    }

    /// Reads [`Sample`](sateen_status::Sample)s, oldest first.
    pub fn history(&self) -> JournalReader {
        JournalReader::new(&self.dir.history())
    }

    /// The end of a container's log, from about `bytes` of its files.
    pub async fn last_lines(&self, id: &ContainerId, bytes: u64) -> Result<Vec<LogLine>, Error> {
        self.site.refresh(&|other| other == id).await?;
        Ok(sateen_cluster::last_lines(&self.dir, id, bytes)?)
    }

    /// The logs of the containers that `wanted` accepts.
    pub fn logs(&self, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Logs {
        Logs::new(&self.dir, wanted)
    }

    /// Checks that there is such a group or instance, which may have been scaled away since.
    pub async fn check_container(&self, group: &str, instance: Option<u32>) -> Result<(), Error> {
        let status = self.site.status().await?;
        let names = status.groups.keys().map(String::as_str).chain([MASTER]);
        if !names.clone().any(|known| known == group) {
            return Err(unknown_group(group, names).into());
        }
        self.site.refresh(&|id| id.group == group && instance == Some(id.instance)).await?;
        let launched = Local::of(&self.dir)?.known_of(group).into_iter();
        let sizes = launched
            .map(|id| id.instance + 1)
            .chain(status.groups.get(group).map(|it| it.expected));
        let size = sizes.max().unwrap_or(0);
        if let Some(unknown) = instance.filter(|&instance| instance >= size) {
            return Err(unknown_instance(group, unknown, size).into());
        }
        Ok(())
    }
}
