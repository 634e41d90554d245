//! The commands, and a job's life from outside.

use std::fs;

use serde_json::json;

use crate::data::parameters::scalars;
use crate::harness::process::{self, Signal};
use crate::harness::{Outcome, SGD, Site, assert_contains, until};

#[test]
fn a_wrong_job_file_exits_2_with_its_line_and_the_nearest_spelling() {
    let site = Site::new();
    let params = |params: &str| format!("plugin = 'adam'\nparams = {{ {params} }}");
    for (optimizer, message) in [
        (
            "plugin = 'adam'\nparms = {}".into(),
            ":5: unknown key `optimizers.a.parms`; did you mean `params`?",
        ),
        ("plugin = 'adagard'".into(), ":4: no plugin `adagard` is bundled"),
        ("plugin = 'adagard'".into(), "did you mean `adagrad`?"),
        (params("beta = 1"), ":5: plugin `adam` has no parameter `beta`; did you mean `betas`?"),
        (params("lr = -1"), ":5: parameter `lr` of plugin `adam` must be at least 0, not -1"),
        (params("lr = 'fast'"), ":5: parameter `lr` of plugin `adam` must be a number"),
        (params("betas = [0.9]"), ":5: parameter `betas` of plugin `adam` must hold 2 numbers"),
        (
            "plugin = 'sgd'\n[servers]\nfailover_timeout = '50ms'".into(),
            ":6: `servers.failover_timeout` must be at least 500ms",
        ),
        (
            "plugin = 'sgd'\n[servers]\nreplicas = 2".into(),
            ":6: `servers.replicas` must be at most the number of servers",
        ),
    ] {
        let head = "name = 'j'\ngroups.g.command = ['touch', 'ran']\n[optimizers.a]";
        site.write("job.toml", format!("{head}\n{optimizer}"));
        for command in ["check", "run"] {
            let told = site.sateen(&format!("{command} job.toml")).exits(2, message);
            assert!(told.starts_with("error: job.toml:"), "{told}");
        }
    }
    site.sateen("run absent.toml").exits(2, "absent.toml");
    assert!(!site.path("ran").exists() && !site.path("home").exists());
}

#[test]
fn init_never_overwrites_a_job_file() {
    let site = Site::new();
    site.write("job.toml", "mine");
    site.sateen("init").exits(2, "job.toml");
    assert_eq!(fs::read_to_string(site.path("job.toml")).unwrap(), "mine");
}

#[test]
fn any_program_is_a_container_and_its_logs_outlive_the_job() {
    let site = Site::new();
    fs::create_dir(site.path("project")).unwrap();
    let script = "echo $SATEEN_JOB $SATEEN_GROUP $SATEEN_INSTANCE/$SATEEN_INSTANCES $OWN ${PWD##*/}; sateen --version >&2";
    let group = format!("command = ['sh', '-c', '{script}']\ninstances = 2\nenv.OWN = 'x'");
    site.write("project/job.toml", format!("name = 'plain'\n[groups.g]\n{group}"));
    let run = site.sateen("run project/job.toml");
    assert_contains(&run.err, "g/0 | plain g 0/2 x project");
    run.succeeds();

    let mut lines = site.json_lines("logs plain g/1");
    lines.sort_by_key(|line| line["stream"].to_string());
    let lines = Vec::from_iter(lines.iter().map(|line| json!([line["stream"], line["text"]])));
    let version = format!("sateen {}", env!("CARGO_PKG_VERSION"));
    assert_eq!(lines, [json!(["stderr", version]), json!(["stdout", "plain g 1/2 x project"])]);
    assert_eq!(site.json("list")[0]["state"], "completed");
    site.sateen("wait plain").succeeds();
    site.sateen("status plane").exits(2, "did you mean `plain`?");
    site.sateen("logs plain h").exits(2, "`g`");
    site.sateen("logs plain g/2").exits(2, "has no instance `2`");
}

#[test]
fn status_shows_a_running_job_and_its_name_is_taken() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let trainer = job.trainer(0);
    trainer.step().unwrap();
    trainer.report(&[("auc", 0.5), ("loss", f64::NAN)]).unwrap();
    trainer.report(&[("auc", 0.92)]).unwrap();

    let status = job.status();
    assert_eq!(
        json!([status["name"], status["state"], status["step"]]),
        json!(["job", "running", 1])
    );
    assert_eq!(status["metrics"], json!({"auc": 0.92, "loss": null}));
    assert_eq!(status["optimizers"]["default"]["plugin"], "sgd");
    let servers = &status["groups"]["servers"];
    let server = &servers["instances"][1];
    let shown = json!([servers["expected"], server["id"], server["state"], server["restarts"]]);
    assert_eq!(shown, json!([2, 1, "running", 0]));
    assert!(server["memory_bytes"].as_u64().unwrap() > 1 << 20 && server["node"].is_string());
    assert!(process::is_alive(job.pid("servers/1")) && process::is_alive(job.master_pid()));
    assert_contains(site.sateen("status job").succeeds(), "job: running at step 1");
    site.sateen("run job.toml").exits(2, "the job `job` is running");
}

#[test]
fn when_the_trainers_finish_the_servers_stop_and_nothing_is_restarted() {
    let site = Site::new();
    let job = site.start(2, 2, &[SGD]);
    job.exit(0, 0);
    let trainers = || job.status()["groups"]["workers"]["instances"].clone();
    until("one trainer to finish", || trainers()[0]["state"] == "completed");
    job.trainer(1).step().unwrap();
    job.complete();

    let status = job.status();
    assert_eq!(status["state"], "completed");
    for (group, state) in [("workers", "completed"), ("servers", "stopped")] {
        for instance in status["groups"][group]["instances"].as_array().unwrap() {
            assert_eq!(json!([instance["state"], instance["restarts"]]), json!([state, 0]));
        }
    }
    site.assert_no_process_is_left();
}

#[test]
fn a_server_is_published_only_once_it_serves_what_it_restored() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..300_000));
    scalars(&trainer).push(&ids, &vec![1.0; ids.len()]).unwrap();
    trainer.step().unwrap();
    job.complete();

    site.sateen("run job.toml --detach --resume checkpoints").succeeds();
    assert_eq!(scalars(&job.reader()).rows().unwrap(), 300_000);
    let addresses = crate::data::protocol::addresses(&job);
    assert_ne!(addresses[0], addresses[1]);
}

#[test]
fn a_server_that_ends_in_any_way_takes_the_job_back() {
    for (signal, how) in [
        (Signal::KILL, "was killed by signal 9"),
        (Signal::TERM, "exited with status 0"),
        (Signal::INT, "exited with status 0"),
    ] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD]);
        let trainer = job.trainer(0);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| trainer.step());
            process::signal(job.pid("servers/1"), signal);
            assert!(waiting.join().unwrap().is_err());
        });
        job.rewound(1);
        assert_contains(site.sateen("events job").succeeds(), &format!("servers/1 {how}"));
    }
}

#[test]
fn a_failed_trainer_fails_the_job_and_its_whole_steps_are_saved() {
    let site = Site::new();
    let job = site.start_with("--set groups.workers.max_restarts=0", 2, 2, &[SGD]);
    job.train(|trainer| trainer.step().unwrap());
    job.exit(1, 3);
    job.wait().exits(1, "workers/1 exited with status 3");
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 1);
    site.assert_no_process_is_left();
}

#[test]
fn stop_saves_a_last_checkpoint_and_ends_a_follower_of_the_logs() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let follower = site.spawn("logs job --follow");
    job.trainer(0).step().unwrap();
    assert_contains(site.sateen("stop job").succeeds(), "job: stopped at step 1");
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 1);
    assert_contains(Outcome::of(follower).succeeds(), "the job has stopped");
    job.wait().exits(1, "was stopped");
    site.assert_no_process_is_left();
}

#[test]
fn ctrl_c_stops_everything_even_a_process_that_left_its_group() {
    for signal in [Signal::INT, Signal::TERM] {
        let site = Site::new();
        let script = "setsid sleep 1000 & sleep 1000 & touch started-$SATEEN_INSTANCE; wait";
        let group = format!("command = ['sh', '-c', '{script}']\ninstances = 2\ntrainer = true");
        site.write("job.toml", format!("name = 'j'\nservers.instances = 2\n[groups.g]\n{group}"));
        let run = site.spawn("run job.toml");
        until("the containers", || {
            site.path("started-0").exists() && site.path("started-1").exists()
        });
        process::signal(run.id(), signal);
        Outcome::of(run).exits(1, "the job `j` was stopped");
        site.assert_no_process_is_left();
    }
}

#[test]
fn training_goes_on_while_the_master_is_paused() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let (trainer, master) = (job.trainer(0), job.master_pid());
    process::pause(master);
    let table = scalars(&trainer);
    table.push(&[1], &[1.0]).unwrap();
    trainer.step().unwrap();
    trainer.report(&[("loss", 0.5)]).unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [-1.0]);
    process::signal(master, Signal::CONT);
    trainer.finish().unwrap();
    assert_eq!(job.status()["metrics"]["loss"], 0.5);
}
