//! The commands that take a job's name.

use std::io::{self, BufWriter, Write};
use std::time::Duration;
use std::{env, iter};

use sateen_cluster::LogLine;
use sateen_master::{Control, Error, JobState, Recorded, Status};
use sateen_model::{ContainerId, Level};
use sateen_spec::{Home, MASTER, SERVERS};
use serde_json::json;
use tokio::time::sleep;

use crate::Result;
use crate::output::{json_line, log_line, plain, say, say_json, table, unless_closed, warn};
use crate::status::{headline, results};

/// Logs are plain files, which tell nobody when they grow.
pub(crate) const LOG_POLL: Duration = Duration::from_millis(100);

pub(crate) async fn open(job: &str) -> Result<Control> {
    Control::open(Home::from_env()?.job(job).map_err(Error::bad_input)?, &env::current_exe()?).await
}

pub(crate) async fn list(json: bool) -> Result {
    let mut all = Vec::new();
    for dir in Home::from_env()?.jobs() {
        match async { Control::open(dir, &env::current_exe()?).await?.status().await }.await {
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
    let control = open(job).await?;
    if let Some((group, instance)) = &containers {
        control.check_container(group, *instance).await?;
    }
    let wanted = move |id: &ContainerId| {
        containers.as_ref().is_none_or(|(group, instance)| {
            id.group == *group && instance.is_none_or(|it| it == id.instance)
        })
    };
    let mut logs = control.logs(wanted.clone());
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
    print(&control, &wanted, follow, write_new).await
}

/// Only masters and servers are known to begin their lines with one.
fn level(id: &ContainerId, text: &str) -> Option<Level> {
    let word =
        text.split_whitespace().next().filter(|_| [MASTER, SERVERS].contains(&&*id.group))?;
    word.trim_end_matches(':').to_lowercase().parse().ok()
}

pub(crate) async fn events(job: &str, follow: bool, json: bool) -> Result {
    let control = open(job).await?;
    let mut events = control.events();
    let write_new = |out: &mut dyn Write| {
        iter::from_fn(|| events.read()).try_for_each(|recorded: Recorded| match json {
            true => writeln!(out, "{}", json_line(&recorded)?),
            false => writeln!(out, "{} {}", recorded.time, plain(&recorded.event)),
        })
    };
    print(&control, &|_| false, follow, write_new).await
}

/// Prints what there is, and with `follow`, what comes until the job ends.
async fn print(
    control: &Control,
    logs: &dyn Fn(&ContainerId) -> bool,
    follow: bool,
    mut write_new: impl FnMut(&mut dyn Write) -> io::Result<()>,
) -> Result {
    let mut out = BufWriter::new(io::stdout());
    loop {
        // Asked first, so that the last round reads the last line.
        let more = control.refresh(logs).await? && follow;
        match write_new(&mut out).and_then(|()| out.flush()) {
            Ok(()) if more => sleep(LOG_POLL).await,
            done => return unless_closed(done),
        }
    }
}

pub(crate) async fn wait(job: &str) -> Result {
    let control = open(job).await?;
    control.ended().await?;
    control.collect(warn).await?;
    conclude(&control.status().await?)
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
    let control = open(job).await?;
    let was_running = control.goes_on().await?;
    control.stop(force, warn).await?;
    let status = control.status().await?;
    if was_running && !force && status.state == JobState::Failed {
        return conclude(&status);
    }
    iter::once(headline(&status)).chain(results(&status)).try_for_each(say)
}
