//! The save with which a job ends cannot be written.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::data::checkpoints::{count_until, saved_scalars};
use crate::harness::{App, GATED, SGD, Site, assert_contains, eventually};

/// A job at step 3 that saves to its state folder, where a file is in the way.
fn blocked<'a>(site: &'a Site, settings: &str) -> App<'a> {
    let app =
        site.app(&format!("{SGD}\n{settings}\ngroups.workers = {{ {GATED}, trainer = true }}"));
    count_until(&app.connect("workers/0"), 3);
    fs::write(app.dir().checkpoints(), "").unwrap();
    app
}

#[test]
fn stop_fails_and_the_servers_stay_until_the_model_is_saved_elsewhere() {
    let site = Site::new();
    let app = blocked(&site, "");
    let told = site.sateen("stop job").exits(1, "the last checkpoint could not be saved");
    assert_contains(&told, "The servers keep the model for another 30m");
    assert_contains(&told, "sateen checkpoint save job DIR");
    app.replace_master();
    site.sateen("stop job").exits(1, "The servers keep the model");
    assert_contains(&app.status()["reason"], "The servers keep the model");

    let saved = site.sateen("checkpoint save job elsewhere").succeeds();
    app.wait().exits(1, "was stopped");
    assert_eq!(app.status()["checkpoint"], saved.trim());
    assert_eq!(saved_scalars(&site, "elsewhere"), [3.0; 100]);
    site.assert_no_process_is_left();
}

#[test]
fn a_job_that_completes_waits_likewise_and_saves_once_there_is_room() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    count_until(&job.trainer(0), 3);
    let (server, usual) = (Pid::from_raw(job.pid("servers/0") as i32), getrlimit(Resource::Fsize));
    prlimit(server, Resource::Fsize, Rlimit { current: Some(16), ..usual }).unwrap();
    job.exit(0, 0);
    let event = eventually("the failure", || job.events("checkpoint-failed").pop());
    assert_contains(&event["reason"], "The servers keep the model");

    prlimit(server, Resource::Fsize, usual).unwrap();
    assert_contains(site.sateen("stop job").succeeds(), "job: completed at step 3");
    assert_eq!(saved_scalars(&site, "checkpoints"), [3.0; 100]);
}

#[test]
fn the_servers_stay_only_for_the_stated_time_and_force_ends_them_sooner() {
    let site = Site::new();
    let app = blocked(&site, "training.timeout = '10s'");
    app.end("workers/0", 0);
    app.wait().exits(1, "the last checkpoint could not be saved");
    site.assert_no_process_is_left();

    let site = Site::new();
    let _app = blocked(&site, "");
    site.sateen("stop job").exits(1, "`sateen stop job --force` would kill the job");
    site.sateen("stop job --force").succeeds();
    site.assert_no_process_is_left();
}

#[test]
fn stop_spares_the_servers_of_a_job_that_no_master_can_save() {
    let site = Site::new();
    let app = blocked(&site, "");
    let lives = app.liveness("servers/0");
    app.kill_supervision();
    site.sateen("stop job").exits(1, "The servers keep the model");
    assert!(lives());

    app.kill_supervision();
    fs::write(app.dir().store().join("master.redb"), "").unwrap();
    site.sateen("stop job").exits(1, "no master could save the model, so the servers run on");
    assert!(lives());
}

/// A file system of 64 MiB, until this is dropped.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn at(path: PathBuf) -> Self {
        fs::create_dir_all(&path).unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=64m,mode=700", "tmpfs"]).arg(&path);
        assert!(mount.status().unwrap().success());
        Self(path)
    }

    fn fill(&self) {
        let mut file = fs::File::create(self.0.join("filler")).unwrap();
        let full = io::copy(&mut io::repeat(1), &mut file).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a disk"]
fn a_model_can_be_saved_elsewhere_from_a_really_full_disk() {
    for stops in [true, false] {
        let site = Site::new();
        let disk = SmallDisk::at(site.path("home"));
        let app = site.app(&format!("{SGD}\ngroups.workers = {{ {GATED}, trainer = true }}"));
        count_until(&app.connect("workers/0"), 3);
        disk.fill();
        if stops {
            let told = site.sateen("stop job").exits(1, "No space left on device");
            assert_contains(told, "The servers keep the model");
        } else {
            app.end("workers/0", 0);
            eventually("the failure", || app.events("checkpoint-failed").pop());
        }
        site.sateen("checkpoint save job elsewhere").succeeds();
        assert_eq!(app.wait().code, Some(stops.into()));
        assert_eq!(app.instance("workers/0")["restarts"], 0);
        assert_eq!(saved_scalars(&site, "elsewhere"), [3.0; 100]);
    }
}
