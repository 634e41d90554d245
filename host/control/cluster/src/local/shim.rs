//! The process that owns one container, so that the container does not depend on the master.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, iter};

use rustix::process::{self, WaitOptions, WaitStatus, getpid, set_child_subreaper, setsid};
use sateen_machine::at_path;
use sateen_spec::var;
use sateen_wire::StopSignals;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::files::{Files, State};
use super::logs::{Recorder, Stream};
use super::process::{Process, boot, children};
use super::revival::RestartPolicy;
use crate::stage::copy_afresh;
use crate::{Exit, Launch, Signal};

/// The subcommand under which the binary must call [`run_shim`], with the container's folder.
pub const SHIM_COMMAND: &str = "shim";

/// The time limit for reading output that is still in the pipes when the container has ended.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
/// The disk space that is reserved for recording the exit.
const SPARE_BYTES: usize = 8 << 10;
/// Silence is counted in this many ticks, so a pause of the machine is not blamed on the master.
const TICKS: u32 = 8;

/// A byte on the control pipe.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Order {
    Terminate = b't',
    Kill = b'k',
    KillForMemory = b'm',
    /// A master's heartbeat.
    Beat = b'b',
}

/// Runs a shim. Standard input has the launch's number and its [`Launch`], as JSON. A byte on
/// standard output says that the container runs.
pub fn run_shim(folder: &Path) -> io::Result<()> {
    // Leaves the launcher's terminal, since the launcher turns Ctrl-C into an orderly stop.
    setsid()?;
    let (number, launch): (u64, Launch) = serde_json::from_reader(io::stdin().lock())?;
    let files = Files(folder.to_owned());
    let (lock, previous) = (files.lock()?, files.state().launch);
    if previous >= number {
        return Ok(());
    }
    let control = files.create_control(number, previous)?;
    let mark = format!("{:032x}", fastrand::u128(..));
    let shim = Some(Process::of(std::process::id()));
    let mut state = State { launch: number, boot: boot().into(), mark, shim, ..State::default() };
    files.set_state(&state)?;
    // If a full disk kept the exit from being recorded, a completed container would run again.
    let spare = folder.join("spare");
    let _ = fs::write(&spare, [1; SPARE_BYTES]);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut lock = Some(lock);
    let exit = runtime.block_on(async {
        let mut shim = Shim::new(&files, &launch, control.try_clone()?)?;
        shim.supervise(&mut state, &mut lock).await
    });
    state.exit = Some(exit.unwrap_or_else(|error| Exit::NotStarted(error.to_string())));
    let _ = fs::remove_file(spare);
    // Stored before the pipe closes, since that tells others to read the state.
    files.set_state(&state)
}

struct Shim<'a> {
    files: &'a Files,
    launch: &'a Launch,
    log: Arc<Recorder>,
    orders: Orders,
    child_ended: unix::Signal,
    /// False once the container was ordered to end, so that such a master is not restarted.
    is_wanted: bool,
}

struct Orders {
    control: Receiver,
    signals: StopSignals,
}

impl Orders {
    async fn next(&mut self) -> Order {
        let all = [Order::Terminate, Order::KillForMemory, Order::Beat];
        tokio::select! {
            () = self.signals.next() => Order::Terminate,
            Ok(byte) = self.control.read_u8() => {
                all.into_iter().find(|&order| order as u8 == byte).unwrap_or(Order::Kill)
            }
        }
    }
}

impl<'a> Shim<'a> {
    fn new(files: &'a Files, launch: &'a Launch, control: File) -> io::Result<Self> {
        if !launch.spare_daemons {
            set_child_subreaper(Some(getpid()))?;
        }
        let signals = StopSignals::catch()?;
        Ok(Self {
            log: Arc::new(Recorder::open(&files.log(), launch.logs, &launch.hidden)?),
            orders: Orders { control: Receiver::from_file(control)?, signals },
            child_ended: signal(SignalKind::child())?,
            is_wanted: true,
            files,
            launch,
        })
    }

    async fn supervise(&mut self, state: &mut State, lock: &mut Option<File>) -> io::Result<Exit> {
        if let Some((staged, own)) = &self.launch.files {
            copy_afresh(staged, own)?;
        }
        let mut revival = RestartPolicy::default();
        loop {
            let began = Instant::now();
            let exit = match self.run_once(state, lock).await {
                // A failed restart is retried, since its cause, such as a full disk, may pass.
                Err(error) if lock.is_none() => Exit::NotStarted(error.to_string()),
                outcome => outcome?,
            };
            let revives = self.launch.revive.is_some() && self.is_wanted;
            let Some(pause) = revival.after(&exit, began.elapsed()).filter(|_| revives) else {
                return Ok(exit);
            };
            self.log.note(match exit {
                // The master's last words are already the previous line of the log.
                Exit::Status { code, .. } => {
                    format!("the master exited with status {code}; starting another")
                }
                _ => format!("the master {exit}; starting another"),
            });
            let countermanded = async { while self.orders.next().await == Order::Beat {} };
            if timeout(pause, countermanded).await.is_ok() {
                return Ok(exit);
            }
        }
    }

    async fn run_once(&mut self, state: &mut State, lock: &mut Option<File>) -> io::Result<Exit> {
        let mut child = spawn(self.launch, &state.mark)?;
        let first = Process::of(child.id());
        let follow = |pipe: Option<OwnedFd>, stream: Stream| {
            let pipe = Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?)?;
            io::Result::Ok(tokio::spawn(self.log.clone().record(pipe, stream)))
        };
        let mut announce = || {
            let out = follow(child.stdout.take().map(Into::into), Stream::Stdout)?;
            let err = follow(child.stderr.take().map(Into::into), Stream::Stderr)?;
            state.process = Some(first);
            self.files.set_state(state).map(|()| (out, err))
        };
        let (out, err) = announce().inspect_err(|_| first.signal_group(Signal::Kill))?;
        if lock.take().is_some() {
            // The launcher may be gone already, which changes nothing.
            let _ = io::stdout().write_all(b"\n");
        }

        let (status, exceeded) = self.watch(first).await;
        first.signal_group(Signal::Kill);
        kill_descendants();

        let last_words =
            timeout(DRAIN_LIMIT, async { out.await.and(err.await).ok().flatten() }).await;
        Ok(match status.terminating_signal() {
            Some(signal) => {
                exceeded.map_or(Exit::Signal(signal), |limit| Exit::OutOfMemory { limit })
            }
            None => Exit::Status {
                code: status.exit_status().unwrap_or(1),
                last_words: last_words.ok().flatten(),
            },
        })
    }

    /// Relays orders until `first` ends. Returns its status, and any memory limit that it exceeded.
    async fn watch(&mut self, first: Process) -> (WaitStatus, Option<u64>) {
        let (mut exceeded, mut terminated, mut silent_ticks) = (None, false, 0);
        let limit = self.launch.revive.unwrap_or_default();
        loop {
            if let Some(status) = reap(first.pid) {
                return (status, exceeded);
            }
            tokio::select! {
                _ = self.child_ended.recv() => {}
                () = sleep(limit / TICKS), if !limit.is_zero() => {
                    silent_ticks += 1;
                    if silent_ticks == TICKS {
                        self.log.note(format!("the master has been silent for {limit:?}"));
                        first.signal_group(Signal::Kill);
                    }
                }
                order = self.orders.next() => match order {
                    Order::Beat => silent_ticks = 0,
                    // A new master may repeat its predecessor's SIGTERM, and many programs take a
                    // second signal as an order to abort.
                    Order::Terminate if std::mem::replace(&mut terminated, true) => {}
                    Order::Terminate => {
                        self.is_wanted = false;
                        first.signal_group(Signal::Terminate);
                    }
                    Order::Kill | Order::KillForMemory => {
                        exceeded = exceeded.or(self.launch.memory_limit.filter(|_| order != Order::Kill));
                        self.is_wanted = false;
                        first.signal_group(Signal::Kill);
                    }
                }
            }
        }
    }
}

fn spawn(launch: &Launch, mark: &str) -> io::Result<Child> {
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
        .env(var::LAUNCH, mark)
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

/// Kills all that the container left. Orphans become this process's children, whatever their group.
fn kill_descendants() {
    // Checking for children first saves reading all of /proc for a container that leaves none.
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
