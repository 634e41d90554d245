//! Who can reach a job, what its master may do, and what a user lacks.

use std::fs;

use sateen_credentials::{Credentials, Token};
use sateen_wire::{PodStub, ServerStub, block_on};
use serde_json::{Value, json};

use crate::harness::kubernetes::VOLUME;
use crate::harness::{IDLE, Outcome, SGD, Site, assert_contains, until};

#[test]
#[ignore = "needs Kubernetes"]
fn a_caller_needs_the_jobs_certificates_and_its_token() {
    let (site, other) = (Site::on_kubernetes(), Site::on_kubernetes());
    let (job, stranger) =
        (site.start(1, 1, &[SGD]), other.app(&format!("groups.g = {{ {IDLE} }}")));
    let (own, theirs) = (job.dir().credentials().unwrap(), stranger.dir().credentials().unwrap());
    let (ours, foreign) =
        (own.certificates.as_deref().unwrap(), theirs.certificates.as_deref().unwrap());
    // It trusts the job, so it is the job that has to refuse it.
    let credulous = sateen_credentials::Certificates {
        authority: ours.authority.clone(),
        certificate: foreign.certificate.clone(),
        key: foreign.key.clone(),
    };
    let wrong = [
        Credentials { certificates: None, ..own.clone() },
        Credentials { token: own.token.clone(), ..theirs.clone() },
        Credentials { certificates: Some(credulous.into()), ..own.clone() },
        Credentials { token: Token::generate().unwrap(), ..own.clone() },
    ];
    let server = job.status()["services"]["servers"][0]["address"].as_str().unwrap().to_owned();
    let home = site.pod("master/0")["spec"]["containers"][0]["env"].clone();
    let home =
        home.as_array().unwrap().iter().find(|it| it["name"] == "SATEEN_HOME").unwrap()["value"]
            .clone();
    let master = site
        .kubectl(&format!(
            "exec sateen-job-0 -- cat {}/jobs/job/run/address",
            home.as_str().unwrap()
        ))
        .succeeds();
    let first_process =
        |container| format!("{}:7400", site.pod(container)["status"]["podIP"].as_str().unwrap());
    let admits = |address: &str, credentials| {
        block_on(ServerStub::connect(address, credentials)).unwrap().is_ok()
    };
    for address in [server, master, first_process("workers/0")] {
        assert!(admits(&address, &own), "{address}");
        assert!(!wrong.iter().any(|it| admits(&address, it)), "{address}");
    }
    let (address, commander) = (first_process("master/0"), job.dir().master_credentials().unwrap());
    assert_eq!(
        [&own, &commander].map(|it| block_on(PodStub::connect(&address, it)).unwrap().is_ok()),
        [false, true]
    );
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_master_has_few_rights_and_its_containers_have_none() {
    let site = Site::on_kubernetes();
    site.app(&format!("groups.g = {{ {IDLE} }}"));
    let account = format!("--as=system:serviceaccount:{}:sateen-job", site.namespace());
    for allowed in ["get pods", "get nodes"] {
        site.kubectl(&format!("{allowed} {account}")).succeeds();
    }
    for refused in [
        "get pods --namespace=default",
        "get pods --all-namespaces",
        "get secrets --namespace=kube-system",
        "get secret sateen-job.master",
        "get configmaps",
        "get namespaces",
        "cordon node1",
    ] {
        site.kubectl(&format!("{refused} {account}")).exits(1, "forbidden");
    }
    let pod = site.pod_name("g/0");
    for absent in ["/var/run/secrets/kubernetes.io", "/run/sateen/master"] {
        site.kubectl(&format!("exec {pod} -- ls {absent}")).exits(1, "No such file");
    }
}

#[test]
fn a_missing_kubeconfig_says_what_to_do() {
    let site = Site::new();
    site.prepare_app(&format!(
        "cluster = {{ kind = 'kubernetes', image = 'x' }}\ngroups.g = {{ {IDLE} }}"
    ));
    let mut run = site.command("run job.toml");
    run.env("KUBECONFIG", site.path("none")).env_remove("KUBERNETES_SERVICE_HOST");
    assert_contains(Outcome::of(run.spawn().unwrap()).exits(2, "set KUBECONFIG"), "none");
    assert_eq!(site.json("list"), json!([]));
}

#[test]
#[ignore = "needs Kubernetes"]
fn what_the_cluster_lacks_or_refuses_is_named_and_nothing_is_left() {
    let site = Site::on_kubernetes();
    let group = format!("groups.g = {{ {IDLE} }}");
    for (flags, setting, code, message) in [
        ("--set cluster.namespace=nowhere", "", 2, "`kubectl create namespace nowhere`"),
        ("--set cluster.context=nowhere", "", 2, "nowhere"),
        ("", VOLUME, 2, "has no PersistentVolumeClaim `state`; create it"),
        ("", "cluster.pods.g.spec.toleration = []", 2, r#"unknown field "spec.toleration""#),
        ("", "cluster.upload = ['absent.py']", 2, "absent.py: No such file"),
        (
            "--set cluster.launch_timeout=2s",
            "cluster.images.master = 'absent:1'",
            1,
            "its image absent:1 cannot be pulled",
        ),
        ("", "cluster.images.master = 'busybox:local'", 1, "its image has no `sateen` on its PATH"),
    ] {
        site.prepare_app(&format!("{setting}\n{group}"));
        site.sateen(&format!("run job.toml {flags}")).exits(code, message);
        site.assert_no_process_is_left();
    }
    let app = site.app(&format!("cluster.images.g = 'busybox:local'\n{group}"));
    app.wait().exits(1, "g/0 could not be started: its image has no `sateen` on its PATH");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_user_is_told_the_rights_they_lack_and_needs_none_beyond_the_namespace() {
    let site = Site::on_kubernetes();
    site.kubectl("create serviceaccount user").succeeds();
    let mut config: Value =
        serde_json::from_str(&site.kubectl("config view --raw --output=json").succeeds()).unwrap();
    config["users"][0]["user"] =
        json!({"token": site.kubectl("create token user").succeeds().trim()});
    fs::write(site.path(".kubeconfig"), config.to_string()).unwrap();
    let as_user = |line: &str| {
        Outcome::of(site.command(line).env("KUBECONFIG", site.path(".kubeconfig")).spawn().unwrap())
    };
    site.prepare_app("groups.g.command = ['echo', 'hello']");
    assert_contains(
        as_user("run job.toml").exits(2, "ask the cluster's administrator"),
        "create statefulsets, ",
    );

    let account = format!("{}:user", site.namespace());
    site.kubectl(&format!(
        "create rolebinding user --clusterrole=admin --serviceaccount={account}"
    ))
    .succeeds();
    until("the right", || {
        site.kubectl(&format!("get pods --as=system:serviceaccount:{account}")).code == Some(0)
    });
    assert_contains(as_user("run job.toml").exits(0, "places pods alone"), "g/0 | hello");
    site.assert_no_process_is_left();

    let app = site.prepare_app("servers = { instances = 2, replicas = 2 }");
    as_user("run job.toml --detach").succeeds();
    let servers = ["servers/0", "servers/1"];
    let nodes = servers.map(|it| app.when_in(it, "running")["node"].clone());
    assert_eq!(nodes, servers.map(|it| site.pod(it)["spec"]["nodeName"].clone()));
    assert_ne!(nodes[0], nodes[1]);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_missing_kubeconfig_is_skipped_and_a_broken_one_is_an_error_even_in_a_pod() {
    let site = Site::on_kubernetes();
    let (app, real) =
        (site.prepare_app(&format!("groups.g = {{ {IDLE} }}")), std::env::var("KUBECONFIG"));
    let both = format!("{}:{}", site.path("absent").display(), real.unwrap());
    Outcome::of(site.command("run job.toml --detach").env("KUBECONFIG", both).spawn().unwrap())
        .succeeds();
    app.when_in("g/0", "running");

    let in_pod = "exec sateen-job-0 -- env SATEEN_HOME=/sateen/home";
    let run = "sateen run /sateen/folder/job.toml";
    site.kubectl(&format!("{in_pod} {run}")).exits(2, "ask the cluster's administrator");
    for config in ["/sateen/folder/job.toml", "/absent"] {
        site.kubectl(&format!("{in_pod} KUBECONFIG={config} {run}"))
            .exits(2, "no Kubernetes cluster to use");
    }
}
