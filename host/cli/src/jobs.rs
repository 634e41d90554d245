//! The commands that take a job's name.

use std::env;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use sateen_master::{Control, Error, JobState, Status};
use sateen_spec::Home;
use serde_json::json;
use tokio::time::sleep;

use crate::Result;
use crate::output::{self, note, say, say_json, table, unless_closed};

/// Logs are plain files, which tell nobody when they grow.
pub(crate) const LOG_POLL: Duration = Duration::from_millis(100);

pub(crate) fn open(job: &str) -> Result<Control> {
    Ok(Control::open(Home::from_env()?.job(job).map_err(Error::bad_input)?, &env::current_exe()?))
}

pub(crate) async fn list(json: bool) -> Result {
    let mut all = Vec::new();
    for dir in Home::from_env()?.jobs() {
        match Control::open(dir, &env::current_exe()?).status().await {
            Ok(status) => all.push(status),
            Err(error) => note(format_args!("warning: {error}")),
        }
    }
    if json {
        return say_json(&all);
    }
    let row = |status: Status| [status.name, status.state.to_string(), status.step.to_string()];
    say(table(["JOB", "STATE", "STEP"], all.into_iter().map(row)))
}

pub(crate) async fn status(job: &str, json: bool) -> Result {
    let status = open(job)?.status().await?;
    if json {
        return say_json(&status);
    }
    say(format_args!("{}: {} at step {}", status.name, status.state, status.step))?;
    status.reason.iter().try_for_each(|reason| say(format_args!("reason: {reason}")))?;
    status.optimizers.iter().try_for_each(|(name, active)| say(output::optimizer(name, active)))?;
    say_results(&status)?;
    let rows = status.groups.iter().flat_map(|(name, group)| {
        group.instances.iter().map(move |instance| {
            let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
            [
                format!("{name}/{}", instance.id),
                instance.state.to_string(),
                or_dash(instance.pid.map(|pid| pid.to_string())),
                or_dash(instance.memory_bytes.map(output::bytes)),
                or_dash(instance.exit.clone()),
            ]
        })
    });
    say(format_args!("\n{}", table(["CONTAINER", "STATE", "PID", "MEMORY", "END"], rows)))
}

fn say_results(status: &Status) -> Result {
    status
        .metrics
        .iter()
        .try_for_each(|(name, value)| say(format_args!("{name}: {}", output::metric(*value))))?;
    status
        .checkpoint
        .iter()
        .try_for_each(|path| say(format_args!("checkpoint: {}", path.display())))
}

pub(crate) async fn logs(job: &str, containers: Option<&str>, follow: bool, json: bool) -> Result {
    let control = open(job)?;
    let mut logs = containers
        .map_or_else(|| Ok(control.logs(|_| true)), |selector| control.logs_of(selector))?;
    let mut out = BufWriter::new(io::stdout());
    loop {
        // Asked first, so that the last round reads the last line.
        let more = follow && control.is_supervised();
        let written = logs.read_new(|id, line| {
            if json {
                let (time, stream, text) = (&line.time, line.stream, &line.text);
                let object = json!({"time": time, "group": id.group, "instance": id.instance, "stream": stream, "text": text});
                writeln!(out, "{object}")
            } else {
                writeln!(out, "{} {id} | {}", line.time, line.text)
            }
        });
        match written.and_then(|()| out.flush()) {
            Ok(()) if more => sleep(LOG_POLL).await,
            done => return unless_closed(done),
        }
    }
}

pub(crate) async fn wait(job: &str) -> Result {
    let control = open(job)?;
    control.ended().await;
    conclude(&control.status().await?)
}

/// Prints how a job ended, and fails unless it completed.
pub(crate) fn conclude(status: &Status) -> Result {
    let Status { name, state, step, reason, .. } = status;
    if *state == JobState::Completed {
        say(format_args!("{name}: completed at step {step}"))?;
    }
    say_results(status)?;
    match (state, reason) {
        (JobState::Completed, _) => Ok(()),
        (_, Some(reason)) => Err(Error::failed(format!("the job `{name}` failed: {reason}"))),
        (_, None) => Err(Error::failed(format!("the job `{name}` was stopped at step {step}"))),
    }
}

pub(crate) async fn stop(job: &str, force: bool) -> Result {
    let control = open(job)?;
    let was_running = control.is_supervised();
    control.begin_stop(force).await;
    control.ended().await;
    control.clean_up(force).await;
    let status = control.status().await?;
    if was_running && !force && status.state == JobState::Failed {
        return conclude(&status);
    }
    say(format_args!("{}: {} at step {}", status.name, status.state, status.step))?;
    say_results(&status)
}
