//! The commands that take a job file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::iter;
use std::path::Path;
use std::time::{Duration, Instant};

use sateen_cluster::Logs;
use sateen_job_folder::Home;
use sateen_jobs::{JobHandle, Prepared, Resume};
use sateen_journal::JournalReader;
use sateen_machine::at_path;
use sateen_model::{ContainerId, Error};
use sateen_spec::{MASTER, SERVERS};
use sateen_status::{Event, Recorded};
use sateen_wire::StopSignals;
use tokio::time::sleep;

use crate::arguments::JobFileArguments;
use crate::jobs::{LOG_POLL, conclude};
use crate::output::{self, note, say, warn};
use crate::{Result, on_this_thread};

const EXAMPLE: &str = include_str!("../../../../examples/clicks/job.toml");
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
    let prepared = Prepared::check(&file.file, &file.overrides, resume)?;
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
    output::say_json(&sateen_cluster::preview(&prepare(file, None)?.stored().job)?)
}

pub(crate) fn run(file: &JobFileArguments, detach: bool, resume: Option<&Resume>) -> Result {
    let prepared = prepare(file, resume)?;
    let (name, summary) = (prepared.stored().job.name.clone(), summary(&prepared));
    let home = Home::from_env()?;
    match resume {
        Some(_) => prepared.notes.iter().for_each(note),
        None => prepared.earlier_checkpoint(&home).into_iter().for_each(note),
    }
    on_this_thread(async {
        // Caught before anything starts, so that no Ctrl-C can leave a job behind.
        let mut signals = StopSignals::catch()?;
        let handle = launch(&prepared, &home, signals.next()).await?;
        note(format_args!("started the {summary}"));
        if detach { say(name) } else { attend(&handle, signals).await }
    })
}

/// Starts the job. In a cluster that can take minutes, so `given_up` ends the attempt.
pub(crate) async fn launch(
    prepared: &Prepared,
    home: &Home,
    given_up: impl Future<Output = ()>,
) -> Result<JobHandle> {
    let job = &prepared.stored().job;
    tokio::select! {
        handle = prepared.launch(home, warn) => return handle,
        () = given_up, if !job.is_local() => {}
    }
    if home.dir_for(&job.name).stored_job().is_ok_and(|it| it.lineage == prepared.stored().lineage)
    {
        JobHandle::named(&job.name).await?.stop(true, warn).await?;
    }
    Err(Error::failed(format!("the job `{}` was stopped", job.name)))
}

/// Shows a job's progress until its end, and stops it on a signal.
async fn attend(handle: &JobHandle, signals: StopSignals) -> Result {
    let mut news = News::of(handle);
    let ended = async {
        handle.site.ended().await?;
        handle.rescue().await
    };
    let kill = tokio::select! {
        ended = ended => ended.map(|()| false)?,
        () = stop_on(signals, handle) => true,
        () = show_progress(handle, &mut news) => false,
    };
    if kill {
        note("killing the job");
        handle.stop(true, warn).await?;
    }
    handle.site.collect(&warn).await?;
    news.show(handle).await;
    conclude(&handle.site.status().await?)
}

fn is_users(id: &ContainerId) -> bool {
    ![MASTER, SERVERS].contains(&id.group.as_str())
}

/// Begins to stop the job at the first signal, and returns at the second.
async fn stop_on(mut signals: StopSignals, handle: &JobHandle) {
    signals.next().await;
    let first = Instant::now();
    note("stopping the job; Ctrl-C again kills it without a checkpoint");
    let stop = async {
        if let Err(error) = handle.stop_in_order().await {
            warn(&error);
        }
        std::future::pending().await
    };
    let again = async {
        // Wrappers such as `timeout` deliver one signal twice, which must not cost the checkpoint.
        while first.elapsed() <= Duration::from_millis(250) {
            signals.next().await;
        }
    };
    tokio::select! {
        () = stop => {}
        () = again => {}
    }
}

async fn show_progress(handle: &JobHandle, news: &mut News) {
    let (mut last_output, mut last_step) = (Instant::now(), 0);
    loop {
        sleep(LOG_POLL).await;
        if news.show(handle).await {
            last_output = Instant::now();
        } else if last_output.elapsed() >= QUIET {
            last_output = Instant::now();
            if let Some(status) =
                handle.site.status().await.ok().filter(|status| status.step != last_step)
            {
                last_step = status.step;
                let parts = [vec![format!("step {last_step}")], output::metrics(&status, " ")];
                note(parts.concat().join(", "));
            }
        }
    }
}

/// Readers of what the user's groups write, and of the events that report trouble.
pub(crate) struct News {
    logs: Logs,
    events: JournalReader,
}

impl News {
    pub(crate) fn of(handle: &JobHandle) -> Self {
        Self { logs: handle.logs(is_users), events: handle.events() }
    }

    /// Returns whether there was anything new.
    pub(crate) async fn show(&mut self, handle: &JobHandle) -> bool {
        // Whatever this fails to copy comes with a later call.
        let _ = handle.site.refresh(&is_users).await;
        // Events are read first and shown last, so a container's last words precede its failure.
        let events = iter::from_fn(|| self.events.read()).map(|recorded: Recorded| recorded.event);
        let trouble = Vec::from_iter(events.filter(Event::is_trouble));
        let mut any = !trouble.is_empty();
        // Errors are ignored, since a closed terminal is no reason to stop attending to the job.
        let _ = self.logs.read_new(|id, line| {
            any = true;
            output::log_line(&mut io::stderr(), id, &line.text)
        });
        for event in trouble {
            warn(&event);
            if let Event::LaunchTimeout { .. } = event
                && let Ok(status) = handle.site.status().await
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
