//! Slurm's commands: submitting, listing and cancelling one run's tasks.
//!
//! Each command is a call to the cluster's one controller. So all who need the queue share a listing,
//! and each says how old it may be.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io};

use sateen_job_folder::JobDir;
use sateen_machine::at_path;
use sateen_model::{Backoff, LaunchId};
use sateen_spec::{Job, SecretSource, var};
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Submission;
use super::submission::output_option;
use super::task::TASK_COMMAND;
use crate::Local;

/// The least time between two listings by one process.
pub(super) const LEAST_AGE: Duration = Duration::from_secs(1);
/// The most time between two tries, while listings fail.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Slurm's commands retry by themselves for about this long, if the controller is away.
const CALL_LIMIT: Duration = Duration::from_secs(120);
/// The most submissions and cancellations at a time.
const MAX_CALLS: usize = 4;

/// A job or a step, as `squeue` shows it.
#[derive(Clone, Debug, Default)]
pub(super) struct Entry {
    pub(super) id: String,
    pub(super) state: String,
    pub(super) reason: String,
    pub(super) nodes: String,
    pub(super) cpus: u64,
    /// The time limit, and what is left of it.
    pub(super) limit: Option<Duration>,
    pub(super) left: Option<Duration>,
}

impl Entry {
    pub(super) fn runs(&self) -> bool {
        self.state == "RUNNING"
    }

    /// Whether Slurm is killing the job or cleaning up after it, and has yet to say why.
    pub(super) fn is_completing(&self) -> bool {
        self.state == "COMPLETING"
    }

    /// How the job has ended, in words that follow a container's name. `None` until it has.
    pub(super) fn fate(&self) -> Option<String> {
        Some(match &*self.state {
            "CANCELLED" | "REVOKED" => "was cancelled in Slurm".into(),
            "PREEMPTED" => "was pre-empted by Slurm".into(),
            "TIMEOUT" | "DEADLINE" => "reached its time limit in Slurm".into(),
            "NODE_FAIL" | "BOOT_FAIL" => {
                format!("was lost with its node {}", self.nodes).trim_end().into()
            }
            "OUT_OF_MEMORY" => "was killed by Slurm, since it ran out of memory".into(),
            "COMPLETED" | "FAILED" => "lost its Slurm job".into(),
            _ => return None,
        })
    }

    /// Why the job does not run yet.
    pub(super) fn delay(&self) -> String {
        let why = match &*self.reason {
            "Resources" => "other jobs have the resources",
            "Priority" => "other jobs come first",
            "None" | "" => return "it waits for Slurm".into(),
            "BeginTime" => "its start time has not come",
            "PartitionDown" | "PartitionInactive" => "its partition is closed",
            "PartitionTimeLimit" => "it asks for more time than its partition allows",
            "JobHeldUser" | "JobHeldAdmin" => "it is held",
            other if other.starts_with("QOS") || other.starts_with("Assoc") => {
                "a limit of the account is reached"
            }
            other => return format!("it waits in Slurm's queue: {other}"),
        };
        format!("it waits in Slurm's queue, since {why} ({})", self.reason)
    }
}

pub(super) struct Listing {
    /// When Slurm was asked.
    pub(super) taken: Instant,
    /// Slurm forgets a job some minutes after its end, and a step at once.
    pub(super) tasks: Vec<(LaunchId, Entry)>,
    pub(super) allocation: Option<Entry>,
}

impl Listing {
    /// A launch's task. Of two, as after a master's death, one that has not ended wins.
    pub(super) fn of(&self, which: &LaunchId) -> Option<&Entry> {
        let own = self.tasks.iter().filter(|(other, _)| other == which);
        own.map(|(_, entry)| entry).min_by_key(|entry| entry.fate().is_some())
    }

    pub(super) fn unended(&self) -> impl Iterator<Item = &(LaunchId, Entry)> {
        self.tasks.iter().filter(|(_, entry)| entry.fate().is_none())
    }
}

/// A task that Slurm has been asked for.
pub(super) enum Submitted {
    /// A batch job with this id.
    Job(String),
    /// A step, which lasts as long as its `srun`.
    Step(Child),
}

/// Listings that have failed in a row. All who ask get the last error, until the next try is due.
struct Outage {
    began: Instant,
    next_try: Instant,
    error: String,
}

pub(super) struct Queue {
    pub(super) dir: JobDir,
    pub(super) submission: Submission,
    last: Mutex<Option<Rc<Listing>>>,
    outage: RefCell<Option<Outage>>,
    calls: Semaphore,
}

impl Queue {
    pub(super) fn new(dir: &JobDir, submission: Submission) -> Self {
        let (last, outage) = Default::default();
        Self { dir: dir.clone(), submission, last, outage, calls: Semaphore::new(MAX_CALLS) }
    }

    /// A listing that is at most `age` old. It waits for as long as Slurm is away.
    pub(super) async fn listing(&self, age: Duration) -> Rc<Listing> {
        let mut backoff = Backoff::from_millis(2000, 60_000);
        loop {
            match self.try_listing(age).await {
                Ok(listing) => return listing,
                Err(error) => tracing::warn!("{error}"),
            }
            sleep(backoff.pause()).await;
        }
    }

    pub(super) async fn try_listing(&self, age: Duration) -> io::Result<Rc<Listing>> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        match &*last {
            Some(last) if last.taken + age >= asked => return Ok(last.clone()),
            Some(last) => sleep_until(last.taken + LEAST_AGE).await,
            None => {}
        }
        let began = match &*self.outage.borrow() {
            Some(it) if Instant::now() < it.next_try => return Err(io::Error::other(&*it.error)),
            outage => outage.as_ref().map_or(asked, |it| it.began),
        };
        let listing = self.list().await;
        let next_try = Instant::now() + (began.elapsed() / 2).clamp(LEAST_AGE, LONGEST_PAUSE);
        let outage = |error: &io::Error| Outage { began, next_try, error: error.to_string() };
        self.outage.replace(listing.as_ref().err().map(outage));
        Ok(last.insert(listing?.into()).clone())
    }

    async fn list(&self) -> io::Result<Listing> {
        let (taken, submission) = (Instant::now(), &self.submission);
        let common = ["--noheader", "--me", "--all"];
        let mut jobs = command("squeue");
        let jobs =
            output(jobs.args(common).args(["--states=all", "--format=%i|%T|%N|%C|%l|%L|%r|%j"]))
                .await?;
        let mut all = Vec::from_iter(jobs.lines().filter_map(parse_job));
        let allocation = all.iter().find(|(_, it)| Some(&it.id) == submission.allocation.as_ref());
        let allocation = allocation.map(|(_, entry)| entry.clone());
        if let Some(Entry { id, .. }) = allocation.as_ref().filter(|it| it.fate().is_none()) {
            let mut steps = command("squeue");
            let steps = output(steps.args([
                "--noheader",
                "--steps",
                &format!("--jobs={id}"),
                "--format=%i|%j",
            ]))
            .await?;
            let step = |(id, name): (&str, &str)| {
                (
                    name.to_owned(),
                    Entry { id: id.into(), state: "RUNNING".into(), ..Entry::default() },
                )
            };
            all.extend(steps.lines().filter_map(|line| line.split_once('|')).map(step));
        }
        let tasks =
            all.into_iter().filter_map(|(name, it)| Some((submission.launch_named(&name)?, it)));
        Ok(Listing { taken, tasks: tasks.collect(), allocation })
    }

    /// The file with what Slurm and the task itself have said, as opposed to the container.
    fn output_file(&self, which: &LaunchId) -> io::Result<PathBuf> {
        Ok(Local::of(&self.dir)?.folder(&which.id).join("slurm.out"))
    }

    pub(super) fn last_words(&self, which: &LaunchId) -> Option<String> {
        let text = fs::read_to_string(self.output_file(which).ok()?).ok()?;
        let mut errors = text.lines().filter(|line| !line.contains("Exited with exit code"));
        errors.rfind(|line| !line.trim().is_empty()).map(str::to_owned)
    }

    /// Asks for a task, on `node` if there is one. `extra` are further arguments of the task.
    pub(super) async fn submit(
        &self,
        job: &Job,
        which: &LaunchId,
        node: Option<&str>,
        extra: &[&str],
    ) -> io::Result<Submitted> {
        let (_turn, LaunchId { id, launch }) = (self.calls.acquire().await, which);
        let (file, is_step) = (self.output_file(which)?, self.submission.allocation.is_some());
        file.parent().map_or(Ok(()), fs::create_dir_all).map_err(at_path(&file))?;
        let said = File::create(&file).map_err(at_path(&file))?;
        let mut submit = command(if is_step { "srun" } else { "sbatch" });
        // Slurm would keep a secret with the rest of the environment.
        job.secrets
            .values()
            .filter_map(SecretSource::variable)
            .for_each(|it| _ = submit.env_remove(it));
        submit
            .env(var::HOME, self.dir.home())
            .current_dir(self.dir.home())
            .args(self.submission.options(job, &id.group))
            .arg(format!("--job-name={}", self.submission.name(which)))
            .args(node.map(|node| format!("--nodelist={node}")));
        if !is_step {
            submit.arg("--parsable").arg(output_option(&file)).arg(Submission::script(&self.dir));
        }
        submit
            .arg(self.dir.bin().join("sateen"))
            .args([
                TASK_COMMAND,
                &job.name,
                &id.group,
                &id.instance.to_string(),
                &launch.to_string(),
            ])
            .args(extra);
        if is_step {
            // In a group of its own, it outlives a master, and a Ctrl-C that is for `sateen run`.
            let step = submit.process_group(0).stdout(said.try_clone()?).stderr(said).spawn();
            return step.map(Submitted::Step).map_err(|error| not_run("srun".as_ref(), error));
        }
        let answer = output(&mut submit).await?;
        let last = answer.lines().last().unwrap_or_default();
        Ok(Submitted::Job(last.split(';').next().unwrap_or_default().into()))
    }

    /// Has Slurm end these jobs or steps. One that has ended already is no error.
    pub(super) async fn cancel<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a str>,
    ) -> io::Result<()> {
        let (_turn, ids) = (self.calls.acquire().await, Vec::from_iter(ids));
        match ids[..] {
            [] => Ok(()),
            _ => output(command("scancel").arg("--quiet").args(ids)).await.map(drop),
        }
    }

    /// Lets a waiting job start on any node, and keeps its place in the queue.
    pub(super) async fn unpin(&self, id: &str) -> io::Result<()> {
        let _turn = self.calls.acquire().await;
        output(command("scontrol").args(["update", &format!("JobId={id}"), "ReqNodeList="]))
            .await
            .map(drop)
    }
}

/// One of Slurm's commands, without the variables that would make it act on the caller's own job, or
/// filter what it lists.
pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    let is_inherited = |name: &str| {
        let is_slurms =
            ["SLURM_", "SQUEUE_", "SINFO_", "SCANCEL_"].iter().any(|it| name.starts_with(it));
        (is_slurms && !name.starts_with("SLURM_CONF") && name != "SLURM_JWT") || name == var::LAUNCH
    };
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| is_inherited(name)).for_each(|name| _ = command.env_remove(name));
    // Each would make `sbatch` do other than submit one job here, and no option turns it off.
    command.env_remove("SBATCH_WAIT").env_remove("SBATCH_ARRAY_INX").env_remove("SBATCH_CLUSTERS");
    command.stdin(Stdio::null());
    command
}

fn not_run(program: &OsStr, error: io::Error) -> io::Error {
    io::Error::other(format!("cannot run Slurm's `{}`: {error}", program.display()))
}

/// What a command prints. Its failure is [`io::ErrorKind::InvalidInput`] unless a retry may help.
pub(super) async fn output(command: &mut Command) -> io::Result<String> {
    /// Slurm's words for a controller that is away or busy, and for a limit that time lifts.
    const PASSING: [&str; 5] =
        ["Unable to contact", "timed out", "temporarily", "Zero Bytes", "SubmitJob"];
    let program = command.as_std().get_program().to_owned();
    let done = timeout(CALL_LIMIT, command.kill_on_drop(true).output()).await;
    let done = done.unwrap_or_else(|late| Err(late.into())).map_err(|it| not_run(&program, it))?;
    if done.status.success() {
        return Ok(String::from_utf8_lossy(&done.stdout).into_owned());
    }
    let said =
        Vec::from_iter(String::from_utf8_lossy(&done.stderr).lines().map(str::to_owned)).join("; ");
    let is_passing = PASSING.iter().any(|words| said.contains(words));
    Err(io::Error::new(
        if is_passing { io::ErrorKind::Other } else { io::ErrorKind::InvalidInput },
        said,
    ))
}

/// A job's name and entry. The name is the line's last field, since it can hold anything.
fn parse_job(line: &str) -> Option<(String, Entry)> {
    let [id, state, nodes, cpus, limit, left, reason, name] =
        Vec::from_iter(line.splitn(8, '|'))[..]
    else {
        return None;
    };
    let [id, state, nodes, reason] = [id, state, nodes, reason].map(str::to_owned);
    let (cpus, limit, left) = (cpus.parse().unwrap_or(0), parse_time(limit), parse_time(left));
    Some((name.into(), Entry { id, state, reason, nodes, cpus, limit, left }))
}

/// Reads `[[days-]hours:]minutes:seconds`. Anything else, such as `UNLIMITED`, is `None`.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_queue_is_read_whatever_its_name_holds() {
        let (name, entry) = parse_job("7|PENDING||2|1-02:00:00|3:04|Priority|a|b").unwrap();
        let times = [entry.limit, entry.left].map(|it| it.unwrap().as_secs());
        assert_eq!((&*name, entry.cpus, times), ("a|b", 2, [93_600, 184]));
        assert_eq!(
            entry.delay(),
            "it waits in Slurm's queue, since other jobs come first (Priority)"
        );
        assert_eq!(["UNLIMITED", "NOT_SET", ""].map(parse_time), [None; 3]);
    }
}
