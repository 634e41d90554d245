//! A running job of any groups, seen from outside.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Mutex;

use rustix::fs::{CWD, Mode, mkfifoat};
use sateen_client::{Address, Job, Place};
use sateen_job_folder::JobDir;
use serde_json::Value;

use super::process::{self, Signal};
use super::{Outcome, Site, eventually, until};

pub(super) const NAME: &str = "job";
/// A command that runs until it is stopped.
pub(crate) const IDLE: &str = "command = ['sleep', '600']";
/// A command that exits with the status that [`App::end`] gives it. Meanwhile, a thread of the test
/// can connect in its place.
pub(crate) const GATED: &str = "command = ['sh', '-c', 'gate=${GATES:-gates}/$SATEEN_GROUP-$SATEEN_INSTANCE; mkfifo $gate 2>&-; read code <> $gate; exit $code']";

pub(crate) fn attach(job: &Address, container: &str) -> Result<Job, sateen_client::Error> {
    let (group, id) = container.split_once('/').unwrap();
    Job::attach(job, Place::new(group, id.parse().unwrap()))
}

pub(crate) struct App<'a> {
    pub(super) site: &'a Site,
    /// Kept open, so that a status waits in its pipe for a container that is still starting.
    gates: Mutex<Vec<File>>,
}

impl Site {
    /// Starts a job called "job", whose file goes on with `text`.
    pub(crate) fn app(&self, text: &str) -> App<'_> {
        self.app_with("", text)
    }

    pub(crate) fn app_with(&self, flags: &str, text: &str) -> App<'_> {
        let app = self.prepare_app(text);
        self.sateen(&format!("run job.toml --detach {flags}")).succeeds();
        app
    }

    /// Writes `job.toml`, for the test to run as it likes.
    pub(crate) fn prepare_app(&self, text: &str) -> App<'_> {
        let _ = fs::remove_dir_all(self.path("gates"));
        fs::create_dir(self.path("gates")).unwrap();
        self.write("job.toml", format!("name = '{NAME}'\n{}{text}", self.cluster_settings(text)));
        App { site: self, gates: Mutex::default() }
    }
}

/// Containers are named as `GROUP/ID`.
impl App<'_> {
    pub(crate) fn dir(&self) -> JobDir {
        self.site.home().job(NAME).unwrap()
    }

    pub(crate) fn connect(&self, container: &str) -> Job {
        let (group, id) = container.split_once('/').unwrap();
        Job::connect_at(self.site.home().path(), NAME, Some((group, id.parse().unwrap()))).unwrap()
    }

    /// Takes a place in an attached group.
    pub(crate) fn attach(&self, container: &str) -> Result<Job, sateen_client::Error> {
        attach(&Address::Within(self.site.home().path().into(), NAME.into()), container)
    }

    /// Makes a [`GATED`] container exit.
    pub(crate) fn end(&self, container: &str, code: i32) {
        let path = self.site.path("gates").join(container.replace('/', "-"));
        // The container may have made it already.
        let _ = mkfifoat(CWD, &path, Mode::RWXU);
        let mut gate = File::options().read(true).write(true).open(path).unwrap();
        gate.write_all(format!("{code}\n").as_bytes()).unwrap();
        self.gates.lock().unwrap().push(gate);
    }

    pub(crate) fn status(&self) -> Value {
        self.site.json(&format!("status {NAME}"))
    }

    /// One field of each of a group's instances.
    pub(crate) fn column(&self, group: &str, field: &str) -> Value {
        let status = self.status();
        status["groups"][group]["instances"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[field].clone())
            .collect()
    }

    pub(crate) fn instance(&self, container: &str) -> Value {
        let (group, id) = container.split_once('/').unwrap();
        self.status()["groups"][group]["instances"][id.parse::<usize>().unwrap()].clone()
    }

    /// Returns the instance once `holds` for it.
    #[track_caller]
    pub(crate) fn when(&self, container: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(container, || Some(self.instance(container)).filter(&holds))
    }

    #[track_caller]
    pub(crate) fn when_in(&self, container: &str, state: &str) -> Value {
        self.when(container, |it| it["state"] == state)
    }

    #[track_caller]
    pub(crate) fn pid(&self, container: &str) -> u32 {
        self.when_in(container, "running")["pid"].as_u64().unwrap() as u32
    }

    /// Returns the instance once it is pending for this reason.
    #[track_caller]
    pub(crate) fn pending_for(&self, container: &str, reason: &str) -> Value {
        self.when(container, |it| {
            it["pending"]["reason"].as_str().is_some_and(|it| it.contains(reason))
        })
    }

    /// Returns what tells whether the container's present process still runs.
    #[track_caller]
    pub(crate) fn liveness(&self, container: &str) -> impl Fn() -> bool {
        let pid = self.pid(container);
        let pod = self.site.namespace.as_ref().map(|_| self.site.pod_name(container));
        move || match &pod {
            Some(pod) => self.site.kubectl(&format!("exec {pod} -- kill -0 {pid}")).code == Some(0),
            None => process::is_alive(pid),
        }
    }

    /// Connects from outside the job.
    pub(crate) fn reader(&self) -> Job {
        Job::connect_at(self.site.home().path(), NAME, None).unwrap()
    }

    pub(crate) fn master_pid(&self) -> u32 {
        self.masters()[0]
    }

    /// The one that leads and then its standbys, once all are there.
    pub(crate) fn masters(&self) -> Vec<u32> {
        let standbys = self.dir().stored_job().unwrap().job.coordination.standby_masters as usize;
        eventually("the masters", || {
            let master = &self.status()["master"];
            let pids = [&master["pid"]].into_iter().chain(master["standbys"].as_array()?);
            let pids = Vec::from_iter(pids.filter_map(|pid| Some(pid.as_u64()? as u32)));
            let is_whole = master["memory_bytes"].is_u64() && pids.len() == 1 + standbys;
            (is_whole && pids.iter().all(|&pid| process::is_alive(pid))).then_some(pids)
        })
    }

    /// Kills the master, and keeps others from taking over until `meanwhile` has returned.
    pub(crate) fn without_master<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        let masters = self.masters();
        let held_up = [&[process::parent(masters[0])], &masters[1..]].concat();
        let _paused = Vec::from_iter(held_up.into_iter().map(process::Paused::new));
        process::signal(masters[0], Signal::KILL);
        until("the master to die", || !process::is_alive(masters[0]));
        meanwhile()
    }

    pub(crate) fn replace_master(&self) {
        self.without_master(|| ());
    }

    /// Kills the masters and their shims.
    pub(crate) fn kill_supervision(&self) {
        let masters = self.masters();
        let shims = Vec::from_iter(masters.iter().map(|&master| process::parent(master)));
        for pid in [shims, masters].concat() {
            process::signal(pid, Signal::KILL);
            until("a process to die", || !process::is_alive(pid));
        }
    }

    pub(crate) fn events(&self, kind: &str) -> Vec<Value> {
        let events = self.site.json_lines(&format!("events {NAME}"));
        events.into_iter().filter(|event| event["kind"] == kind).collect()
    }

    /// The containers that have had an event of this kind, in order.
    pub(crate) fn order_of(&self, kind: &str) -> Vec<String> {
        let name =
            |event: Value| format!("{}/{}", event["group"].as_str().unwrap(), event["instance"]);
        self.events(kind).into_iter().map(name).collect()
    }

    pub(crate) fn log(&self, containers: &str) -> Vec<String> {
        let lines = self.site.json_lines(&format!("logs {NAME} {containers}"));
        lines.iter().map(|line| line["text"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns the first line with `text`, once there is one.
    #[track_caller]
    pub(crate) fn logged(&self, containers: &str, text: &str) -> String {
        eventually(text, || self.log(containers).into_iter().find(|line| line.contains(text)))
    }

    pub(crate) fn wait(&self) -> Outcome {
        self.site.sateen(&format!("wait {NAME}"))
    }
}
