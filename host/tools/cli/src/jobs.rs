//! The commands that take a job's name.

use std::io::{self, BufWriter, Write};
use std::iter;
use std::path::Path;
use std::time::Duration;

use sateen_cluster::LogLine;
use sateen_job_folder::Home;
use sateen_jobs::JobHandle;
use sateen_model::{ContainerId, Error, Level};
use sateen_spec::{MASTER, SERVERS};
use sateen_status::{JobState, Recorded, Status};
use serde_json::json;
use tokio::time::sleep;

use crate::Result;
use crate::output::{json_line, log_line, plain, say, say_json, table, unless_closed, warn};
use crate::status::{headline, results};

/// Logs are polled, since plain files give no notice when they grow.
pub(crate) const LOG_POLL: Duration = Duration::from_millis(100);

pub(crate) async fn list(json: bool) -> Result {
    let mut all = Vec::new();
    for dir in Home::from_env()?.jobs() {
        match async { JobHandle::open(dir).await?.site.status().await }.await {
            Ok(status) => all.push(status),
            Err(error) => warn(&error),
        }
    }
    if json {
        return say_json(&all);
    }
    let row = |status: Status| [status.name, status.state.to_string(), status.step.to_string()];
    say(table(["JOB", "STATE", "STEP"], all.into_iter().map(row)))
}

pub(crate) async fn logs(
    job: &str,
    containers: Option<(String, Option<u32>)>,
    follow: bool,
    json: bool,
) -> Result {
    let handle = JobHandle::named(job).await?;
    if let Some((group, instance)) = &containers {
        handle.check_container(group, *instance).await?;
    }
    let wanted = move |id: &ContainerId| {
        containers.as_ref().is_none_or(|(group, instance)| {
            id.group == *group && instance.is_none_or(|it| it == id.instance)
        })
    };
    let mut logs = handle.logs(wanted.clone());
    let write_new = |out: &mut dyn Write| {
        logs.read_new(|id, LogLine { time, stream, text }| match json {
            true => {
                let (group, instance) = (&id.group, id.instance);
                let line = json!({"time": time, "group": group, "instance": instance, "stream": stream, "level": level(id, text), "text": text});
                writeln!(out, "{}", json_line(&line)?)
            }
            false => log_line(out, format_args!("{time} {id}"), text),
        })
    };
    print(&handle, &wanted, follow, write_new).await
}

/// A log line's level. Only masters and servers are known to begin their lines with one.
fn level(id: &ContainerId, text: &str) -> Option<Level> {
    let word =
        text.split_whitespace().next().filter(|_| [MASTER, SERVERS].contains(&&*id.group))?;
    word.trim_end_matches(':').to_lowercase().parse().ok()
}

pub(crate) async fn events(job: &str, follow: bool, json: bool) -> Result {
    let handle = JobHandle::named(job).await?;
    let mut events = handle.events();
    let write_new = |out: &mut dyn Write| {
        iter::from_fn(|| events.read()).try_for_each(|recorded: Recorded| match json {
            true => writeln!(out, "{}", json_line(&recorded)?),
            false => writeln!(out, "{} {}", recorded.time, plain(&recorded.event)),
        })
    };
    print(&handle, &|_| false, follow, write_new).await
}

/// Prints what has been recorded, and with `follow`, keeps printing until the job ends.
async fn print(
    handle: &JobHandle,
    logs: &dyn Fn(&ContainerId) -> bool,
    follow: bool,
    mut write_new: impl FnMut(&mut dyn Write) -> io::Result<()>,
) -> Result {
    let mut out = BufWriter::new(io::stdout());
    loop {
        // Checked before reading, so that the last round reads the last line.
        let more = handle.site.refresh(logs).await? && follow;
        match write_new(&mut out).and_then(|()| out.flush()) {
            Ok(()) if more => sleep(LOG_POLL).await,
            done => return unless_closed(done),
        }
    }
}

/// Issues a ticket, or revokes that in `file`. Without a file, it revokes all.
pub(crate) async fn ticket(job: &str, file: Option<&Path>, revoke: bool) -> Result {
    let handle = JobHandle::named(job).await?;
    let Some(file) = file.filter(|_| !revoke) else {
        return say(handle.revoke_ticket(file).await?);
    };
    if !handle.issue_ticket(file).await? {
        warn(
            "the job listens on loopback, so the ticket works only on this machine; for others, run it with `cluster.listen`",
        );
    }
    say(format_args!("Wrote {}. Whoever has it can read and train `{job}`", file.display()))
}

pub(crate) async fn wait(job: &str) -> Result {
    let handle = JobHandle::named(job).await?;
    handle.site.ended().await?;
    handle.site.collect(&warn).await?;
    conclude(&handle.site.status().await?)
}

/// Prints how a job ended, and fails unless it completed.
pub(crate) fn conclude(status: &Status) -> Result {
    let Status { name, state, reason, .. } = status;
    if *state == JobState::Completed {
        say(headline(status))?;
    }
    results(status).try_for_each(say)?;
    match (state, reason) {
        (JobState::Completed, _) => Ok(()),
        (_, Some(reason)) => Err(Error::failed(format!("the job `{name}` failed: {reason}"))),
        (_, None) => Err(Error::failed(format!("the job `{name}` was stopped"))),
    }
}

pub(crate) async fn stop(job: &str, force: bool) -> Result {
    let handle = JobHandle::named(job).await?;
    let was_running = handle.site.goes_on().await?;
    handle.stop(force, warn).await?;
    let status = handle.site.status().await?;
    if was_running && !force && status.state == JobState::Failed {
        return conclude(&status);
    }
    iter::once(headline(&status)).chain(results(&status)).try_for_each(say)
}
