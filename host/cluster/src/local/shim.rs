//! The process that owns one container, so that the container does not depend on the master.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, iter};

use rustix::process::{self, WaitOptions, WaitStatus, getpid, set_child_subreaper, setsid};
use sateen_spec::{at_path, read_versioned};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::files::{Files, State};
use super::logs::{Recorder, Stream};
use super::process::{Process, children};
use crate::stage::copy_afresh;
use crate::{Exit, Launch, Signal};

/// The subcommand under which the binary must call [`run_shim`], with the container's folder.
pub const SHIM_COMMAND: &str = "shim";

/// For output that is still in the pipes when the container has ended.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

/// A byte on the control pipe.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Order {
    Terminate = b't',
    Kill = b'k',
    KillForMemory = b'm',
}

/// Standard input is the control pipe. A byte on standard output says that the container runs.
pub fn run_shim(folder: &Path) -> io::Result<()> {
    let files = Files(folder.to_owned());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut state = State::default();
    let exit = runtime.block_on(supervise(&files, &mut state));
    state.exit = Some(exit.unwrap_or_else(|error| Exit::NotStarted(error.to_string())));
    files.set_state(&state)
}

async fn supervise(files: &Files, state: &mut State) -> io::Result<Exit> {
    // Leaves the launcher's terminal, whose Ctrl-C is for the launcher to turn into an orderly stop.
    setsid()?;
    let launch: Launch = read_versioned(&files.launch())?;
    if !launch.spare_daemons {
        set_child_subreaper(Some(getpid()))?;
    }
    let mut control = Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut child_ended = signal(SignalKind::child())?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let log = Arc::new(Recorder::open(&files.log(), launch.logs, &launch.hidden)?);
    if let Some((staged, own)) = &launch.files {
        copy_afresh(staged, own)?;
    }

    let mut child = spawn(&launch)?;
    let first = Process::of_child(child.id());
    let follow = |pipe: Option<OwnedFd>, stream: Stream| {
        let pipe = Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?)?;
        io::Result::Ok(tokio::spawn(log.clone().record(pipe, stream)))
    };
    let mut announce = || {
        let out = follow(child.stdout.take().map(Into::into), Stream::Stdout)?;
        let err = follow(child.stderr.take().map(Into::into), Stream::Stderr)?;
        state.process = Some(first);
        files.set_state(state).map(|()| (out, err))
    };
    let (out, err) = announce().inspect_err(|_| first.signal_group(Signal::Kill))?;
    // The launcher may be gone already, which changes nothing.
    let _ = io::stdout().write_all(b"\n");

    let mut exceeded = None;
    let status = loop {
        if let Some(status) = reap(first.pid) {
            break status;
        }
        tokio::select! {
            _ = child_ended.recv() => {}
            _ = interrupt.recv() => first.signal_group(Signal::Terminate),
            _ = terminate.recv() => first.signal_group(Signal::Terminate),
            Ok(byte) = control.read_u8() => {
                if byte == Order::KillForMemory as u8 {
                    exceeded = launch.memory_limit;
                }
                let gently = byte == Order::Terminate as u8;
                first.signal_group(if gently { Signal::Terminate } else { Signal::Kill });
            }
        }
    };
    first.signal_group(Signal::Kill);
    kill_descendants();

    let last_words = timeout(DRAIN_LIMIT, async { out.await.and(err.await).ok().flatten() }).await;
    Ok(match status.terminating_signal() {
        Some(signal) => exceeded.map_or(Exit::Signal(signal), |limit| Exit::OutOfMemory { limit }),
        None => Exit::Status {
            code: status.exit_status().unwrap_or(1),
            last_words: last_words.ok().flatten(),
        },
    })
}

fn spawn(launch: &Launch) -> io::Result<Child> {
    let (program, arguments) = launch.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let path = launch.env.get("PATH").map(OsString::from).or_else(|| env::var_os("PATH"));
    let path = iter::once(launch.bin.clone()).chain(path.iter().flat_map(env::split_paths));
    // Here, not in the child, so that a relative program is found in this folder too.
    env::set_current_dir(&launch.folder).map_err(at_path(&launch.folder))?;
    let mut command = Command::new(program);
    launch.unset.iter().for_each(|name| _ = command.env_remove(name));
    command
        .args(arguments)
        .env("PWD", &launch.folder)
        .envs(&launch.env)
        .env("PATH", env::join_paths(path).map_err(io::Error::other)?)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| io::Error::other(format!("`{program}`: {error}")))
}

/// Reaps the children that have ended, and returns the status of `first` if it is among them.
fn reap(first: u32) -> Option<WaitStatus> {
    let ended = iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
    ended.filter(|(pid, _)| pid.as_raw_pid() as u32 == first).map(|(_, status)| status).last()
}

/// A process that outlives its parent becomes this one's child, whichever group it has moved to.
fn kill_descendants() {
    // Asking first saves reading all of /proc for the usual container, which leaves nothing.
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let killed =
            |pid: &process::Pid| process::kill_process(*pid, process::Signal::KILL).is_ok();
        let dying: Vec<_> = children().into_iter().filter(killed).collect();
        if dying.is_empty() {
            return;
        }
        for pid in dying {
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
