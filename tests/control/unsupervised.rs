//! A job whose masters and their shims are all dead.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::process::{self, Paused, Signal};
use crate::harness::{Backend, GATED, IDLE, SGD, Site, assert_contains, on_both_backends, until};

on_both_backends!(status_says_so_and_stop_still_saves_what_was_learned);

fn status_says_so_and_stop_still_saves_what_was_learned(backend: Backend) {
    let site = Site::new();
    let job = site.start(2, 1, &[&backend.setting(), SGD]);
    let trainer = job.trainer(0);
    assert_eq!(job.status()["supervised"], true);
    job.kill_supervision();
    job.wait().exits(1, "nothing supervises the job: its master is gone; its containers run on");
    let status = job.status();
    assert_eq!(
        json!([status["state"], status["supervised"], status["master"]["pid"]]),
        json!(["failed", false, null])
    );
    site.sateen("run job.toml")
        .exits(2, "is running without supervision; end it with `sateen stop job`");
    site.sateen("log-level job debug").exits(1, "nothing supervises the job");
    trainer.step().unwrap();

    assert_contains(site.sateen("stop job").succeeds(), "job: stopped at step 1");
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 1);
    site.assert_no_process_is_left();
}

#[test]
fn a_master_without_its_shim_still_supervises() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
    process::signal(process::parent(app.master_pid()), Signal::KILL);
    site.sateen("scale job g=2").succeeds();
    assert_eq!(app.status()["supervised"], true);
    assert_contains(site.sateen("stop job").succeeds(), "job: stopped");
    site.assert_no_process_is_left();
}

#[test]
fn stop_ends_the_containers_of_a_job_whose_store_is_lost() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
    app.when_in("g/0", "running");
    app.kill_supervision();
    fs::write(app.dir().store().join("master.redb"), "").unwrap();
    site.sateen("stop job").succeeds();
    assert_contains(&app.status()["reason"], "master.redb");
    assert!(!app.dir().staging().exists());
    site.assert_no_process_is_left();
}

#[test]
fn stop_ends_what_has_lost_its_shim_and_spares_a_process_with_a_reused_id() {
    for force in ["", "--force"] {
        let site = Site::new();
        let script = "setsid sleep 600 & env -i sleep 600 & echo $!; wait";
        let app = site.app(&format!(
            "groups.g = {{ command = ['sh', '-c', '{script}'] }}\ngroups.gone = {{ {IDLE} }}"
        ));
        let unmarked: u32 = app.logged("g", "").parse().unwrap();
        let (kept, gone) = (app.pid("g/0"), app.pid("gone/0"));
        app.kill_supervision();
        for pid in [process::parent(kept), process::parent(gone), gone] {
            process::signal(pid, Signal::KILL);
            until("it to die", || !process::is_alive(pid));
        }

        // To Sateen, this is as if the kernel had given the dead one's id to a new process.
        let mut bystander = Command::new("setsid").args(["sleep", "600"]).spawn().unwrap();
        for container in ["gone/0", "master/0"] {
            let path = app.dir().containers().join(container).join("state.json");
            let mut state: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            let process = &mut state["content"]["process"];
            *process =
                json!({"pid": bystander.id(), "started": process["started"].as_u64().unwrap() - 1});
            fs::write(path, state.to_string()).unwrap();
        }
        site.sateen(&format!("stop job {force}")).succeeds();
        site.assert_no_process_is_left();
        assert!(!process::is_alive(unmarked) && process::is_alive(bystander.id()));
        bystander.kill().and_then(|()| bystander.wait()).unwrap();
    }
}

#[test]
fn stop_records_the_end_of_a_job_that_has_nothing_left_running() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED} }}"));
    app.when_in("g/0", "running");
    app.kill_supervision();
    app.end("g/0", 0);
    site.assert_no_process_is_left();
    site.sateen("stop job").succeeds();
    assert_eq!(
        (app.column("g", "exit"), app.events("job-stopped").len()),
        (json!(["exited with status 0"]), 1)
    );
}

#[test]
fn shims_that_are_paused_do_not_hold_up_a_stop() {
    for force in ["", "--force"] {
        let site = Site::new();
        let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
        let _paused =
            [app.pid("g/0"), app.master_pid()].map(|pid| Paused::new(process::parent(pid)));
        assert_contains(site.sateen(&format!("stop job {force}")).succeeds(), "job: stopped");
        site.assert_no_process_is_left();
    }
}
