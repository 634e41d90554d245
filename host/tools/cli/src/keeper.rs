//! The process behind `sateen.start()`. It starts a job for a program, and ends that job in order
//! when the program closes its standard input, as dying does.
//!
//! They exchange lines of JSON. The program sends a [`Request`], hears the job's name, and answers
//! with any line. It then hears how to attach, and at last how the job has ended. An error can take
//! the place of any answer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, thread};

use sateen_job_file::{ScriptJob, Source};
use sateen_job_folder::{Home, JobDir};
use sateen_jobs::{JobHandle, Prepared, Resume};
use sateen_model::Error;
use sateen_status::{JobState, Status};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::jobs::LOG_POLL;
use crate::output::{note, warn};
use crate::run::{News, launch};
use crate::status::headline;
use crate::{Result, on_this_thread};

/// The subcommand that must call [`keep`].
pub const KEEPER_COMMAND: &str = "keeper";
/// The most jobs without a name of their own that can have one default name, with a number after it.
const MAX_NAMESAKES: u32 = 256;

/// Set once the program has closed this process's standard input.
static RELEASED: SetOnce<()> = SetOnce::const_new();

#[derive(Deserialize)]
struct Request {
    /// The job file, or else its `keys`.
    file: Option<PathBuf>,
    keys: Value,
    default_name: String,
    group: Option<String>,
    checkpoint: Option<PathBuf>,
    is_warm_start: bool,
    renames: Vec<(String, String)>,
    drops: Vec<String>,
}

pub fn keep() -> Result {
    if let Err(error) = converse() {
        tell(
            json!({"error": error.to_string(), "is_bad_input": matches!(error, Error::BadInput(_))}),
        );
    }
    Ok(())
}

/// The program may have died, which changes nothing here.
fn tell(answer: Value) {
    let _ = writeln!(io::stdout(), "{answer}");
}

fn converse() -> Result {
    let mut lines = io::stdin().lines();
    let request: Request = serde_json::from_str(&lines.next().unwrap_or(Ok(String::new()))?)
        .map_err(Error::bad_input)?;
    let source = match &request.file {
        Some(file) => Source::File(file),
        None => Source::Keys(&request.keys, env::current_dir()?),
    };
    let ScriptJob { mut file, group, is_nameless } =
        ScriptJob::read(source, &request.default_name, request.group.as_deref())
            .map_err(Error::bad_input)?;
    tell(json!({"name": file.job.name}));
    if lines.next().is_none() {
        return Ok(());
    }
    drop(lines);
    thread::spawn(|| (io::copy(&mut io::stdin(), &mut io::sink()), RELEASED.set(())));

    let Request { checkpoint, is_warm_start, renames, drops, .. } = request;
    let resume = checkpoint.map(|from| Resume { from, is_warm_start, renames, drops });
    let home = Home::from_env()?;
    on_this_thread(async {
        let (name, [in_use, _alone]) = take_name(&home, &file.job.name, is_nameless).await?;
        file.job.name.clone_from(&name);
        let prepared = Prepared::check_file(file, resume.as_ref())?;
        prepared.warnings().iter().for_each(warn);
        prepared.notes.iter().for_each(note);
        let handle = launch(&prepared, &home, async { *RELEASED.wait().await }).await?;
        let dir = home.dir_for(&name);
        let attend = async {
            fs::write(kept_mark(&dir), "")?;
            handle.site.connect().await?;
            let ticket =
                Some(dir.run().join("ticket")).filter(|_| !prepared.stored().job.shares_folder());
            if let Some(ticket) = &ticket {
                handle.issue_ticket(ticket).await?;
            }
            tell(json!({"name": name, "group": group, "ticket": ticket}));
            handle.site.ended().await
        };
        let mut news = News::of(&handle);
        let show = async {
            loop {
                sleep(LOG_POLL).await;
                news.show(&handle).await;
            }
        };
        let attended = tokio::select! {
            attended = attend => attended,
            () = RELEASED.wait() => Ok(()),
            never = show => never,
        };
        // From here on, the program's next run waits for this one, and does not take another name.
        drop(in_use);
        let is_own = || dir.stored_job().is_ok_and(|it| it.lineage == prepared.stored().lineage);
        if is_own() {
            handle.stop(false, warn).await?;
            news.show(&handle).await;
        }
        match is_own() {
            true => report(&handle.site.status().await?, attended),
            false => attended,
        }
    })
}

fn report(status: &Status, attended: Result) -> Result {
    let saved =
        status.checkpoint.as_ref().map(|path| format!("; its checkpoint is {}", path.display()));
    note(format_args!("{}{}", headline(status), saved.unwrap_or_default()));
    if let (JobState::Failed, Some(reason)) = (status.state, &status.reason) {
        return Err(Error::failed(format!("the job `{}` failed: {reason}", status.name)));
    }
    attended.map(|()| tell(json!({"checkpoint": status.checkpoint})))
}

/// The file that marks a run as some program's own.
fn kept_mark(dir: &JobDir) -> PathBuf {
    dir.run().join("kept")
}

/// Takes two locks on a name: one while the program uses it, and one until its job has ended. A
/// default name that is in use gets a number. A job that has lost its keeper too is ended here.
async fn take_name(home: &Home, wanted: &str, is_default: bool) -> Result<(String, [File; 2])> {
    let others = (2..=MAX_NAMESAKES).map(|number| format!("{wanted}-{number}"));
    for name in [wanted.to_owned()].into_iter().chain(others.filter(|_| is_default)) {
        let dir = home.dir_for(&name);
        dir.create()?;
        let [in_use, alone] = ["in-use", "keeper"].map(|lock| File::create(dir.root().join(lock)));
        let (in_use, alone) = (in_use?, alone?);
        if in_use.try_lock().is_err() {
            continue;
        }
        alone.lock()?;
        if dir.job_file().exists() {
            let last = JobHandle::open(dir.clone()).await?;
            if kept_mark(&dir).exists() {
                last.stop(false, warn).await?;
            } else if last.site.goes_on().await? {
                continue;
            }
        }
        return Ok((name, [in_use, alone]));
    }
    Err(Error::bad_input(format!(
        "the job `{wanted}` is running; end it with `sateen stop {wanted}`"
    )))
}
