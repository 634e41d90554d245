//! Commands from outside the cluster, and what they bring to the pods.

use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::kubernetes::{Relay, VOLUME};
use crate::harness::{IDLE, Outcome, SGD, Site, assert_contains, in_repository, process, until};

/// No ConfigMap holds it.
const LARGE: usize = 3 << 20;

/// A bundled plugin, with a custom section of that size.
fn large_plugin(name: &str) -> Vec<u8> {
    let mut plugin = fs::read(in_repository(&format!("plugins/built/{name}.wasm"))).unwrap();
    let size =
        [0, 7, 14, 21].map(|shift| (LARGE >> shift) as u8 & 0x7f | u8::from(shift < 21) << 7);
    plugin.extend([&[0][..], &size, b"\x01x", &vec![7; LARGE - 2]].concat());
    plugin
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[test]
#[ignore = "needs Kubernetes"]
fn large_files_and_plugins_arrive_and_an_optimizer_is_swapped() {
    let site = Site::on_kubernetes();
    let data = Vec::from_iter((0..LARGE).map(|_| fastrand::u8(..)));
    fs::create_dir_all(site.path("code/.hidden")).unwrap();
    site.write("code/run.sh", "sha256sum $SATEEN_FILES/data; ls -A code; exec sateen train --synthetic 100000 --epochs 9999");
    site.write("data", &data);
    site.write("first.wasm", large_plugin("sgd"));
    let app = site.app(
        "optimizers.default.plugin = 'first.wasm'
        groups.workers = { command = ['sh', 'code/run.sh'], trainer = true, files = ['data'] }",
    );
    until("training", || app.status()["step"].as_u64() > Some(0));
    assert_contains(&app.log("workers")[0], &sha256(&data));
    assert_eq!(app.log("workers")[1], "run.sh");
    assert_contains(
        site.kubectl(&format!("logs {}", site.pod_name("workers/0"))).succeeds(),
        "run.sh",
    );

    site.write("code/next.wasm", large_plugin("adagrad"));
    site.sateen("swap job default none.wasm").exits(2, "none.wasm");
    site.sateen("swap job default code/next.wasm --param lr=0.05").succeeds();
    site.sateen("scale job servers=2").succeeds();
    let status = app.status();
    assert_contains(&status["optimizers"]["default"]["digest"], &sha256(&large_plugin("adagrad")));
    app.when("servers/1", |it| it["memory_bytes"].as_u64() > Some(0));
    assert_contains(&status["master"]["node"], "node");
    until("training to go on", || app.status()["step"].as_u64() > status["step"].as_u64());
    site.sateen("run job.toml").exits(2, "the job `job` is running");
    site.sateen("checkpoint save job /volume/mine").exits(2, "the job has no `cluster.volume`");

    assert_contains(site.sateen("stop job").succeeds(), "checkpoint: ");
    site.assert_no_process_is_left();
    let saved =
        site.json(&format!("checkpoint inspect {}", app.status()["checkpoint"].as_str().unwrap()));
    assert_eq!(saved["optimizers"]["default"]["plugin"], "next.wasm");
    assert_contains(app.log("servers/1").join("\n"), "stopped");
    assert!(!app.log("master").join("\n").contains("close_notify"));
}

#[test]
#[ignore = "needs Kubernetes"]
fn secrets_are_renewed_live_outlast_the_masters_pod_and_never_reach_the_volume() {
    let site = Site::on_kubernetes();
    site.add_volume("ReadWriteMany");
    site.write("key.txt", "first-value");
    let app = site.app(&format!(
        "{VOLUME}secrets.key.file = 'key.txt'
        groups.g.command = ['sh', '-c', 'echo $(cat $SATEEN_SECRETS/key) $(ls . /volume/.sateen/*/*/*/*/*/run); sleep 600']"
    ));
    let seen = app.logged("g", "[secret]");
    assert!(
        seen.contains("job.toml") && !seen.contains("key.txt") && !seen.contains("store"),
        "{seen}"
    );
    let read = |container: &str| {
        let pod = site.pod_name(container);
        site.kubectl(&format!("exec {pod} -- cat /run/sateen/memory/secrets/key")).succeeds()
    };
    site.write("key.txt", "second-value");
    site.sateen("secret job key --from-file key.txt").succeeds();
    assert_eq!(read("g/0"), "second-value");

    site.delete_by_force("master/0");
    site.sateen("scale job g=2").succeeds();
    assert_eq!([read("g/0"), read("g/1")], ["second-value"; 2]);
    let token = app.dir().master_token().unwrap().text();
    let mut grep = std::process::Command::new("grep");
    grep.args(["-r", "-e", "first-value", "-e", "second-value", "-e", &token, "-e", "PRIVATE KEY"]);
    assert_eq!(grep.arg(site.path(".volume")).status().unwrap().code(), Some(1));
}

#[test]
#[ignore = "needs Kubernetes"]
fn deleting_the_owner_removes_everything_and_the_name_is_free_again() {
    let site = Site::on_kubernetes();
    let job =
        site.start(1, 1, &[SGD, "cluster.pods.servers.spec.terminationGracePeriodSeconds = 1"]);
    let role = format!("sateen-job.{}", site.namespace());
    let left = || {
        let kinds = "pods,statefulsets,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
        let all = site
            .kubectl(&format!("get {kinds} --output=name --selector=sateen/job=job"))
            .succeeds();
        all.lines().filter(|it| !it.starts_with("cluster") || it.ends_with(&role)).count()
    };
    assert_eq!(left(), 12);
    site.kubectl(&format!("delete clusterrole {role}")).succeeds();
    until("the garbage collector", || left() == 0);
    // Under another address it could be another cluster, and the job could be running.
    let (config, relay) = (site.kubectl("config view --raw").succeeds(), Relay::to_api_server());
    site.write(".kubeconfig", config.replace(":6443", &format!(":{}", relay.port)));
    let elsewhere = site.command("stop job").env("KUBECONFIG", site.path(".kubeconfig")).spawn();
    Outcome::of(elsewhere.unwrap()).exits(1, ":6443/, where it began");
    assert_eq!(job.status()["reason"], "it was deleted from the cluster");

    // Without a volume, the master's pod has the only copy of the job's state.
    let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
    app.when_in("g/0", "running");
    site.delete_by_force("master/0");
    app.wait().exits(1, "with `cluster.volume` it would have gone on");
    site.assert_no_process_is_left();
    until("the garbage collector", || left() == 0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_that_is_interrupted_while_it_waits_for_a_node_leaves_nothing() {
    let site = Site::on_kubernetes();
    site.prepare_app(&format!(
        "cluster.pods.master.spec.nodeSelector.a = 'b'\ngroups.g = {{ {IDLE} }}"
    ));
    let run = site.spawn("run job.toml");
    until("the master's pod", || !site.pods("").is_empty());
    assert_eq!(site.json("status job")["state"], "starting");
    process::signal(run.id(), process::Signal::INT);
    Outcome::of(run).exits(1, "the job `job` was stopped");
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn while_the_masters_pod_is_away_stop_gives_up_and_status_shows_what_was_last_seen() {
    let site = Site::on_kubernetes();
    let app = site.app(
        r#"cluster.launch_timeout = '1s'
        coordination = { heartbeat_timeout = '5s', session_timeout = '5s' }
        [groups.g]
        command = ['sh', '-c', 'trap "echo asked" TERM; echo began; while :; do sleep 600 & wait; done']
        stop_grace = '10m'"#,
    );
    app.logged("g", "began");
    let pid = app.when_in("g/0", "running")["pid"].clone();
    site.kubectl("create quota none --hard=pods=0").succeeds();
    until("the quota", || {
        site.kubectl("get quota none --output=jsonpath={.status.used.pods}").succeeds() == "2"
    });
    let stop = site.spawn("stop job");
    app.logged("g", "asked");
    site.delete_by_force("master/0");
    Outcome::of(stop).exits(1, "`sateen stop job --force` would kill the job");

    assert_contains(&app.status()["reason"], "the master is away");
    assert_eq!(app.instance("g/0")["pid"], pid);
    site.sateen("stop job --force").succeeds();
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_volume_that_gives_errors_for_a_while_is_not_taken_for_a_lost_job() {
    let site = Site::on_kubernetes();
    site.add_volume("ReadWriteOnce");
    let app = site.app(&format!("{VOLUME}groups.g = {{ {IDLE} }}"));
    let pid = app.when_in("g/0", "running")["pid"].clone();
    let in_master = |script: &str| {
        let mut exec = site.kubectl_command("exec sateen-job-0 -- sh -c");
        let line = format!("cd $SATEEN_HOME/jobs/job/run && {script}");
        Outcome::of(exec.arg(line).spawn().unwrap()).succeeds()
    };
    in_master("mv job.json kept && ln -s job.json job.json");
    assert_contains(&app.status()["reason"], "Too many levels of symbolic links");
    in_master("rm job.json && mv kept job.json");
    let status = app.status();
    assert_eq!((&status["state"], &app.instance("g/0")["pid"]), (&json!("running"), &pid));
}

#[test]
fn a_dry_run_prints_the_manifests_without_a_cluster() {
    let site = Site::new();
    site.prepare_app(&format!(
        "cluster = {{ image = 'mine:1', pods.g.spec.containers = [{{ resources.limits.'nvidia.com/gpu' = 1 }}] }}
        groups.g = {{ {IDLE}, cpus = 0.5, memory = '1GiB' }}"
    ));
    site.sateen("run job.toml --dry-run").exits(2, "cluster.kind");
    let list = site.sateen("run job.toml --dry-run --set cluster.kind=kubernetes").succeeds();
    let list: Value = serde_json::from_str(&list).unwrap();
    let of_kind = |kind: &str| {
        list["items"].as_array().unwrap().iter().find(|it| it["kind"] == kind).unwrap()
    };
    let (asked, container) =
        (json!({"cpu": "500m", "memory": "1073741824"}), &of_kind("Pod")["spec"]["containers"][0]);
    assert_eq!(
        (&container["image"], &container["resources"]["requests"]),
        (&json!("mine:1"), &asked)
    );
    assert_eq!(
        container["resources"]["limits"],
        json!({"cpu": "500m", "memory": "1073741824", "nvidia.com/gpu": 1})
    );
    assert_eq!(
        of_kind("StatefulSet")["spec"]["template"]["spec"]["serviceAccountName"],
        "sateen-job"
    );
    assert!(!site.path("home").exists());
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_guide_works() {
    let site = Site::on_kubernetes();
    site.add_volume("ReadWriteMany");
    crate::whole::manual::follow_the_guide_to_kubernetes(&site);
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_routes_work_from_outside_and_after_the_job_has_left_the_cluster() {
    let site = Site::on_kubernetes();
    let _app = site.app("groups.workers = { command = ['sateen', 'train', '--synthetic', '5000', '--epochs', '100000'], trainer = true }");
    let ui = site.ui("job");
    let has_loss = || {
        ui.get("/page/curves?metric=loss")["value"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it.is_number())
    };
    until("a loss", has_loss);
    ui.post("/api/scale", serde_json::json!({"group": "servers", "instances": 2})).json(200);
    until("its event", || ui.get("/api/events").to_string().contains("scale-finished"));
    assert_contains(ui.get("/page/log?group=servers&instance=1"), "serving on");
    site.sateen("stop job").succeeds();
    assert!(ui.get("/api/status")["state"] == "stopped" && has_loss());
}
