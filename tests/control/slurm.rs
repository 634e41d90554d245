//! What is special about jobs on Slurm. `.ci/slurm` runs these, and the scenarios that all clusters
//! share.

use std::process::{Command, Stdio};
use std::sync::Mutex;

use serde_json::json;

use super::kubernetes::training::{TRAINER, UNDISTURBED, finish, is_ready_after, train};
use crate::harness::process::{self, Signal};
use crate::harness::slurm::slurm;
use crate::harness::{GATED, IDLE, Outcome, SATEEN, SGD, Site, assert_contains, until};

const ENDLESS: &str = "checkpoint.dir = 'checkpoints'
    groups.workers = { command = ['sateen', 'train', '--synthetic', '10000', '--epochs', '999999'], trainer = true }";
/// Held by the one test that has the node n3.
static SPARE: Mutex<()> = Mutex::new(());

#[test]
#[ignore = "needs Slurm"]
fn the_digest_is_the_local_one_through_a_scaling_a_cancelled_server_and_a_killed_master() {
    let site = Site::on_slurm();
    let app = site.app(&format!("servers = {{ instances = 2, replicas = 2 }}\n{TRAINER}"));
    let nodes = ["servers/0", "servers/1"].map(|it| app.when_in(it, "running")["node"].clone());
    assert_ne!(nodes[0], nodes[1]);
    train(&app, 1, || _ = site.sateen("scale job servers=3").succeeds());
    train(&app, 2, || _ = slurm(&format!("scancel {}", site.task("servers/0"))));
    let replaced = app.when("servers/0", |it| it["restarts"] == 1 && it["ready"] == true);
    assert_eq!(replaced["exit"], "was cancelled in Slurm");
    until("all copies", || app.status()["activity"] == "ready");
    train(&app, 3, || process::signal(app.master_pid(), Signal::KILL));
    until("the next master", || is_ready_after(&app, "master-changed"));
    assert_eq!(app.instance("workers/0")["restarts"], 0);
    assert_eq!(finish(&site, &app, 4), *UNDISTURBED);
}

#[test]
#[ignore = "needs Slurm"]
fn stop_saves_and_leaves_nothing_in_the_queue_even_without_a_master() {
    let site = Site::on_slurm();
    let file = format!(
        "{SGD}
        cluster.groups.late.options = ['--begin=now+1hour']
        groups.late = {{ {IDLE} }}
        [groups.workers]
        {GATED}
        trainer = true"
    );
    for loses_master in [false, true] {
        let job = site.app(&file);
        job.pending_for("late/0", "its start time has not come");
        super::attached::count(&job.connect("workers/0"), 1.0).unwrap();
        if loses_master {
            job.kill_supervision();
            until("the loss", || job.status()["supervised"] == false);
        }
        assert_contains(site.sateen("stop job").succeeds(), "checkpoint: ");
        assert_eq!(json!(site.tasks()), json!([]));
        assert_eq!(job.status()["step"], 1);
    }
    site.app(&format!("groups.g = {{ {IDLE} }}")).when_in("g/0", "running");
    site.sateen("stop job --force").succeeds();
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_master_that_waits_in_the_queue_says_why_and_can_be_stopped() {
    let site = Site::on_slurm();
    let app = site.app(&format!("cluster.options = ['--hold']\ngroups.g = {{ {IDLE} }}"));
    assert_contains(&app.status()["reason"], "since it is held");
    assert_contains(site.sateen("stop job").succeeds(), "stopped");
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn options_reach_slurm_as_arguments_and_what_it_refuses_starts_nothing() {
    let site = Site::on_slurm();
    for (setting, message) in [
        ("cluster.partition = 'absent'", "invalid partition specified: absent"),
        ("cluster.groups.g.gpus = 1", "Slurm refuses `g`"),
        ("cluster.options = ['--qos high']", "`--NAME=VALUE`"),
        ("cluster.options = ['--nodes=2']", "which Sateen sets itself"),
    ] {
        site.prepare_app(&format!("{setting}\ngroups.g = {{ {IDLE} }}"));
        site.sateen("run job.toml").exits(2, message);
        assert_eq!(site.json("list"), json!([]));
    }
    let trap = format!("$(touch {})", site.path("made").display());
    let app = site.app(&format!(
        "cluster.account = '{trap}'
        cluster.groups.g = {{ time = '2h', options = ['--constraint=fast'] }}
        groups.g = {{ command = ['sh', '-c', 'echo \"$0\"; sleep 600', '{trap}'], cpus = 1.5, memory = '1GiB' }}"
    ));
    app.logged("g", &trap);
    let asked =
        slurm(&format!("squeue --noheader --jobs={} --format=%C|%m|%l|%f|%a", site.task("g/0")));
    assert_eq!(asked.trim(), format!("2|1G|2:00:00|fast|{}", trap.to_lowercase()));
    assert!(!site.path("made").exists());
    app.when("g/0", |it| it["memory_bytes"].as_u64() > Some(0));
}

#[test]
#[ignore = "needs Slurm"]
fn waiting_pre_emption_and_a_lost_node_have_their_reasons() {
    let (site, _alone) = (Site::on_slurm(), SPARE.lock());
    let app = site.app(
        r#"cluster.groups.g.partition = 'spare'
        groups.g = { command = ['sh', '-c', 'trap "exit 0" TERM; sleep 600 & wait'], max_restarts = 9 }"#,
    );
    assert_eq!(app.when_in("g/0", "running")["node"], "n3");
    let rival = slurm(
        "sbatch --parsable --partition=urgent --cpus-per-task=4 --output=/dev/null --wrap=sleep${IFS}600",
    );
    let waiting = app.pending_for("g/0", "it waits in Slurm's queue");
    assert_eq!(waiting["exit"], "was pre-empted by Slurm");
    slurm(&format!("scancel {rival}"));
    assert_eq!(app.when_in("g/0", "running")["node"], "n3");

    // The node is back as soon as its daemon has reported again.
    slurm("scontrol update NodeName=n3 State=DOWN Reason=lost");
    assert_contains(&app.when("g/0", |it| it["restarts"] == 2)["exit"], "was lost with its node");
    app.when_in("g/0", "running");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_saves_and_ends_before_its_time_limit() {
    let site = Site::on_slurm();
    let app = site.app(&format!("cluster.time = '1m'\ncluster.save_before = '40s'\n{ENDLESS}"));
    app.wait().exits(1, "Slurm's time limit is near");
    assert!(site.json("checkpoint inspect checkpoints")["step"].as_u64() > Some(0));
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn inside_an_allocation_a_job_runs_as_steps_on_its_nodes() {
    let site = Site::on_slurm();
    site.prepare_app(
        "placements.apart.plugin = 'spread'
        groups.g = { command = ['sh', '-c', 'echo $SLURM_JOB_ID $(hostname)'], instances = 2, placement = 'apart' }
        groups.workers = { command = ['sateen', 'train', '--synthetic', '10000'], trainer = true, after.g = 'completed' }",
    );
    let script = r#"echo $SLURM_JOB_ID; exec "$0" run job.toml"#;
    let salloc = |nodes, tasks| {
        let mut salloc = Command::new("salloc");
        salloc.args([nodes, tasks, "sh", "-c", script, SATEEN]);
        salloc.current_dir(site.path("")).env("SATEEN_HOME", site.home().path());
        Outcome::of(salloc.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    };
    salloc("--nodes=1", "--ntasks=1").exits(2, "need 2 CPUs");
    let printed = salloc("--nodes=2", "--ntasks-per-node=2").succeeds();
    let (id, logs) = (printed.lines().next().unwrap(), site.sateen("logs job g").succeeds());
    ["n1", "n2"].iter().for_each(|node| assert_contains(&logs, &format!("{id} {node}")));
    assert_contains(&printed, "job: completed");
    assert_eq!(site.json("status job")["nodes"][0]["cpus"], 2.0);
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_saves_when_all_of_it_is_cancelled_at_once() {
    let site = Site::on_slurm();
    let app = site.app(ENDLESS);
    until("training", || app.status()["step"].as_u64() > Some(0));
    let all = Vec::from_iter(site.tasks().into_iter().map(|[id, _]| id));
    slurm(&format!("scancel {}", all.join(" ")));
    until("the checkpoint", || app.status()["checkpoint"].is_string());
    assert!(site.json("checkpoint inspect checkpoints")["step"].as_u64() > Some(0));
}
