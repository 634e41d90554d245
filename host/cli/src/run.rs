//! The commands that take a job file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, iter};

use sateen_cluster::Logs;
use sateen_master::{Control, Error, Event, Prepared, Recorded, Resume};
use sateen_model::ContainerId;
use sateen_spec::{Home, JournalReader, MASTER, SERVERS, at_path};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use crate::arguments::JobFileArguments;
use crate::jobs::{self, LOG_POLL, conclude};
use crate::output::{self, note, say, warn};
use crate::{Result, on_this_thread};

const EXAMPLE: &str = include_str!("../../../examples/clicks/job.toml");
/// A job whose containers are silent for this long has its step shown.
const QUIET: Duration = Duration::from_secs(5);

pub(crate) fn init(dir: &Path) -> Result {
    let path = dir.join("job.toml");
    let created = fs::create_dir_all(dir).and_then(|()| File::create_new(&path));
    let mut file = created.map_err(|error| Error::bad_input(at_path(&path)(error)))?;
    file.write_all(EXAMPLE.as_bytes()).map_err(at_path(&path))?;
    say(format_args!("Wrote {0}. Next: sateen run {0}", path.display()))
}

fn prepare(file: &JobFileArguments, resume: Option<&Resume>) -> Result<Prepared> {
    let prepared = Prepared::check(&file.file, &file.overrides, resume, &env::current_exe()?)?;
    prepared.warnings().iter().for_each(warn);
    Ok(prepared)
}

pub(crate) fn check(file: &JobFileArguments) -> Result {
    let prepared = prepare(file, None)?;
    prepared.check_files()?;
    say(format_args!("{} is valid: {}", file.file.display(), summary(&prepared)))?;
    output::plugins(&prepared.stored().plugins).try_for_each(say)
}

fn summary(prepared: &Prepared) -> String {
    let job = &prepared.stored().job;
    let groups = Vec::from_iter(job.all_groups().map(|it| format!("{}={}", it.name, it.instances)));
    format!("job `{}` with {}", job.name, groups.join(", "))
}

pub(crate) fn dry_run(file: &JobFileArguments) -> Result {
    let job = &prepare(file, None)?.stored().job.clone();
    match job.kubernetes {
        Some(_) => output::say_json(&sateen_cluster::kubernetes::preview(job)),
        None => Err(Error::bad_input(
            r#"only a job with `cluster.kind = "kubernetes"` has manifests; `sateen check` validates any"#,
        )),
    }
}

pub(crate) fn run(file: &JobFileArguments, detach: bool, resume: Option<&Resume>) -> Result {
    let prepared = prepare(file, resume)?;
    let (name, summary) = (prepared.stored().job.name.clone(), summary(&prepared));
    let home = Home::from_env()?;
    match resume {
        Some(_) => prepared.notes.iter().for_each(note),
        None => prepared
            .earlier_checkpoint(home.dir_for(&name).checkpoints())
            .into_iter()
            .for_each(note),
    }
    on_this_thread(async {
        // Before anything starts, so that no Ctrl-C can leave a job behind.
        let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        let sateen = env::current_exe()?;
        // A pod can take minutes to start.
        let is_slow = prepared.stored().job.kubernetes.is_some();
        let earlier = || fs::read(home.dir_for(&name).deployment_file()).ok();
        let before = earlier();
        let control = tokio::select! {
            control = prepared.launch(&home, &sateen, warn) => Some(control?),
            () = next_of(&mut signals), if is_slow => None,
        };
        let Some(control) = control else {
            if earlier().is_some_and(|now| Some(now) != before) {
                jobs::open(&name).await?.stop(true, warn).await?;
            }
            return Err(Error::failed(format!("the job `{name}` was stopped")));
        };
        note(format_args!("started the {summary}"));
        if detach { say(name) } else { attend(&control, signals).await }
    })
}

/// Shows a job's progress until its end, and stops it on a signal.
async fn attend(control: &Control, signals: [Signal; 2]) -> Result {
    let logs = control.logs(is_users);
    let mut news = News { logs, events: control.events() };
    let ended = async {
        control.ended().await?;
        control.rescue().await
    };
    let kill = tokio::select! {
        ended = ended => ended.map(|()| false)?,
        () = stop_on(signals, control) => true,
        () = show_progress(control, &mut news) => false,
    };
    if kill {
        note("killing the job");
        control.stop(true, warn).await?;
    }
    control.collect(warn).await?;
    news.show(control).await;
    conclude(&control.status().await?)
}

fn is_users(id: &ContainerId) -> bool {
    ![MASTER, SERVERS].contains(&id.group.as_str())
}

pub(crate) async fn next_of([interrupt, terminate]: &mut [Signal; 2]) {
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
}

/// Begins to stop the job at the first signal, and returns at the second.
async fn stop_on(mut signals: [Signal; 2], control: &Control) {
    next_of(&mut signals).await;
    let first = Instant::now();
    note("stopping the job; Ctrl-C again kills it without a checkpoint");
    let stop = async {
        if let Err(error) = control.stop_in_order().await {
            warn(&error);
        }
        std::future::pending().await
    };
    let again = async {
        // Wrappers such as `timeout` deliver one signal twice, which must not cost the checkpoint.
        while first.elapsed() <= Duration::from_millis(250) {
            next_of(&mut signals).await;
        }
    };
    tokio::select! {
        () = stop => {}
        () = again => {}
    }
}

async fn show_progress(control: &Control, news: &mut News) {
    let (mut last_output, mut last_step) = (Instant::now(), 0);
    loop {
        sleep(LOG_POLL).await;
        if news.show(control).await {
            last_output = Instant::now();
        } else if last_output.elapsed() >= QUIET {
            last_output = Instant::now();
            if let Some(status) =
                control.status().await.ok().filter(|status| status.step != last_step)
            {
                last_step = status.step;
                let parts = [vec![format!("step {last_step}")], output::metrics(&status, " ")];
                note(parts.concat().join(", "));
            }
        }
    }
}

/// What the groups write, and what goes wrong with them.
struct News {
    logs: Logs,
    events: JournalReader,
}

impl News {
    /// Returns whether there was anything new.
    async fn show(&mut self, control: &Control) -> bool {
        // What cannot be copied now comes with a later call.
        let _ = control.refresh(&is_users).await;
        // Read first and shown last, so that a container's last words come before its failure.
        let events = iter::from_fn(|| self.events.read()).map(|recorded: Recorded| recorded.event);
        let trouble = Vec::from_iter(events.filter(Event::is_trouble));
        let mut any = !trouble.is_empty();
        // A closed terminal is no reason to leave the job alone.
        let _ = self.logs.read_new(|id, line| {
            any = true;
            output::log_line(&mut io::stderr(), id, &line.text)
        });
        for event in trouble {
            warn(&event);
            if let Event::LaunchTimeout { .. } = event
                && let Ok(status) = control.status().await
            {
                for (name, group) in &status.groups {
                    let first =
                        group.instances.iter().find_map(|it| Some((it.id, it.pending.as_ref()?)));
                    first.into_iter().for_each(|(id, why)| {
                        note(format_args!("  {name}/{id} is pending: {}", why.reason))
                    });
                }
            }
        }
        any
    }
}
