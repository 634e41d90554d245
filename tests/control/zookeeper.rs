//! What only ZooKeeper can show.

mod comparison;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use sateen_client::{Creation, Op};
use sateen_wire::block_on;
use serde_json::json;
use zookeeper_client::{Acls, Client, CreateMode, Error};

use crate::client::recipes::{await_counts, counters, live};
use crate::control::store::idle;
use crate::harness::process::{self, Paused, Signal};
use crate::harness::{App, Backend, IDLE, Outcome, SGD, Site, assert_contains, eventually, until};

const SHORT_SESSIONS: &str = "coordination.session_timeout = '3s'";

/// The root of the job's shared tree.
fn root(app: &App<'_>) -> String {
    app.status()["store"].as_str().unwrap().strip_prefix(&Backend::ensemble()).unwrap().into()
}

fn as_stranger<T>(work: impl AsyncFnOnce(&Client) -> T) -> T {
    let work = async {
        let connector = Client::connector().with_auth("digest", b"sateen:guess");
        let client = connector.connect(&Backend::ensemble()).await.unwrap();
        client.sync("/").await.unwrap();
        work(&client).await
    };
    block_on(work).unwrap()
}

/// Each living server's process, and whether it leads.
fn ensemble() -> Vec<(u32, bool)> {
    let pids = fs::read_to_string(std::env::var("ZOOKEEPER_PIDS").unwrap()).unwrap();
    let leads = |address: &str| {
        let (mut server, mut answer) = (TcpStream::connect(address).ok()?, String::new());
        server.write_all(b"srvr").and_then(|()| server.read_to_string(&mut answer)).ok()?;
        Some(answer.contains("Mode: leader"))
    };
    let addresses = Backend::ensemble();
    let all = pids.lines().zip(addresses.split(','));
    all.filter_map(|(pid, address)| Some((pid.parse().unwrap(), leads(address)?))).collect()
}

#[test]
fn an_ensemble_that_cannot_be_reached_is_named_and_costs_nothing() {
    let site = Site::new();
    site.app("groups.g.command = ['true']").wait().succeeds();
    // One takes connections and never answers, and the other has nothing behind it.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let servers = format!("{},{}", silent.local_addr().unwrap(), closed.local_addr().unwrap());
    let run = site.sateen(&format!("run job.toml --set coordination.zookeeper={servers}"));
    run.exits(1, &format!("cannot reach ZooKeeper at {servers} within 5s"));
    assert_eq!(site.json("status job")["state"], "completed");
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_job_has_more_containers_than_the_ensemble_takes_connections() {
    let site = Site::new();
    let group = format!("groups.g = {{ {IDLE}, instances = 200, ready = 'connected' }}");
    let app = site.app(&format!("{}{SGD}\n{group}", Backend::ZooKeeper.setting()));
    let all = Vec::from_iter((0..200).map(|id| app.connect(&format!("g/{id}"))));
    let _announcement = all[199].announce("web", "here").unwrap();
    assert_eq!(all[0].discover("web").unwrap().current().len(), 1);
    app.replace_master();
    site.sateen("scale job servers=2").succeeds();
    assert_eq!(app.column("g", "restarts"), json!(vec![0; 200]));
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_job_reaches_an_ensemble_by_tls_only_if_it_knows_the_authority() {
    let site = Site::new();
    let [servers, keys] =
        ["TLS", "KEYS"].map(|it| std::env::var(format!("ZOOKEEPER_{it}")).unwrap());
    let app = site.prepare_app(&format!(
        "groups.g = {{ {IDLE} }}
        coordination.zookeeper = '{servers}'
        coordination.tls = {{ authority = '{keys}/authority.pem', certificate = '{keys}/member.pem', key = '{keys}/member.key' }}"
    ));
    let with = |file: &str| {
        site.sateen(&format!("run job.toml --set coordination.tls.authority={keys}/{file}"))
    };
    with("stranger.pem").exits(1, "cannot reach ZooKeeper");
    with("absent.pem").exits(2, "absent.pem: No such file");
    site.sateen("run job.toml --detach").succeeds();
    let container = app.connect("g/0");
    let _announcement = container.announce("web", "here").unwrap();
    assert_eq!(app.reader().discover("web").unwrap().current().len(), 1);
    site.sateen("stop job").succeeds();
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_jobs_trees_are_closed_to_others_and_go_when_it_ends() {
    for killed in [false, true] {
        let site = Site::new();
        let app = idle(&site, Backend::ZooKeeper, "");
        app.reader()
            .store()
            .commit(&[Op::create("/mine", "private", Creation::Persistent)])
            .unwrap();
        let root = root(&app);
        assert!(root.starts_with("/tests/jobs/job-"), "{root}");
        as_stranger(async |client| {
            let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
            for entry in [format!("{root}/mine"), format!("{root}-master/state")] {
                assert_eq!(client.get_data(&entry).await, Err(Error::NoAuth));
                assert_eq!(client.set_data(&entry, b"", None).await, Err(Error::NoAuth));
                assert_eq!(client.delete(&entry, None).await, Err(Error::NoAuth));
                assert_eq!(
                    client.create(&format!("{entry}2"), b"", &open).await,
                    Err(Error::NoAuth)
                );
            }
            assert_eq!(client.list_children(&root).await, Err(Error::NoAuth));
            assert_eq!(client.delete(&root, None).await, Err(Error::NotEmpty));
        });
        if killed {
            app.kill_supervision();
        }
        site.sateen("stop job --force").succeeds();
        let left = as_stranger(async |client| client.list_children("/tests/jobs").await.unwrap());
        assert!(
            !left.iter().any(|name| format!("/tests/jobs/{name}").starts_with(&root)),
            "{left:?}"
        );
        site.assert_no_process_is_left();
    }
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_master_that_wakes_after_its_successor_took_over_changes_nothing_and_exits() {
    let site = Site::new();
    let idlers = format!("groups.g = {{ {IDLE}, instances = 2 }}");
    let job = site.start(1, 1, &[&Backend::ZooKeeper.setting(), SHORT_SESSIONS, SGD, &idlers]);
    let (trainer, masters) = (job.trainer(0), job.masters());
    let mut events = trainer.events().unwrap();
    let old_address = job.dir().master_address();
    let paused = Paused::new(masters[0]);
    // All of these wait for the old master, which would restart g/0 and stop the job.
    process::kill_all(site.home().path(), "sleep\0");
    process::signal(masters[0], Signal::TERM);
    let save = site.spawn("checkpoint save job saved");
    trainer.step().unwrap();

    Outcome::of(save).succeeds();
    assert_eq!(job.status()["master"]["pid"], masters[1]);
    for container in ["g/0", "g/1"] {
        job.when(container, |it| it["restarts"] == 1 && it["state"] == "running");
    }
    site.sateen("log-level job debug").succeeds();
    assert!(matches!(events.wait().unwrap(), sateen_client::Event::LogLevels(_)));
    let look = || {
        let pids = ["g", "servers", "workers"].map(|group| job.column(group, "pid"));
        (pids, site.json_lines("events job"), job.dir().master_address())
    };
    let before = look();
    assert_ne!(before.2, old_address);

    drop(paused);
    until("it to exit", || !process::is_alive(masters[0]));
    job.logged("master", "this master gives way");
    assert_eq!((job.masters()[0], look()), (masters[1], before));
    assert_eq!(fs::read_dir(site.path("saved")).unwrap().count(), 1);
    trainer.step().unwrap();
    assert_contains(site.sateen("stop job").succeeds(), "stopped at step 2");
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_sole_master_whose_session_has_expired_is_replaced() {
    let site = Site::new();
    let settings = "coordination.standby_masters = 0\ncoordination.heartbeat_timeout = '5m'";
    let app = counters(&site, Backend::ZooKeeper, &format!("{SHORT_SESSIONS}\n{settings}"));
    let (reader, is_live) = (app.reader(), |job| live(job).contains(&"master/0".into()));
    await_counts(&site);
    until("the master to be live", || is_live(&reader));
    let paused = Paused::new(app.master_pid());
    until("its session to expire", || !is_live(&reader));
    await_counts(&site);
    drop(paused);
    until("it to be live again", || is_live(&reader));
    site.sateen("scale job counters=4").succeeds();
    assert_eq!(app.column("counters", "restarts"), json!([0, 0, 0, 0]));
}

#[test]
#[ignore = "needs ZooKeeper"]
fn a_job_outlasts_a_time_without_zookeeper() {
    let site = Site::new();
    let job = site.start(1, 1, &[&Backend::ZooKeeper.setting(), SHORT_SESSIONS, SGD]);
    let (trainer, masters) = (job.trainer(0), job.masters());
    // A standby that is told to stop is replaced.
    process::signal(masters[1], Signal::TERM);
    until("another standby", || job.masters()[1] != masters[1]);
    let master = masters[0];
    let _announcement = trainer.announce("web", "here").unwrap();
    let lock = trainer.lock("l").unwrap();
    let paused = Vec::from_iter(ensemble().into_iter().map(|(pid, _)| Paused::new(pid)));
    until("the master to give way", || !process::is_alive(master) && !lock.is_held());
    trainer.step().unwrap();
    let stop = site.sateen("stop job");
    assert_contains(stop.exits(1, "no master has been elected in ZooKeeper at"), "--force");
    let status = job.status();
    assert_eq!(json!([status["state"], status["supervised"]]), json!(["running", true]));
    assert_contains(&status["reason"], "no master has been elected in ZooKeeper at 127.0.0.1:");

    drop(paused);
    until("the announcement", || job.status()["services"]["web"][0]["address"] == "here");
    job.complete();
}

#[test]
#[ignore = "needs ZooKeeper"]
fn killing_the_ensembles_leader_loses_no_job() {
    let site = Site::new();
    let app = counters(&site, Backend::ZooKeeper, "");
    await_counts(&site);
    let leader = eventually("a leader", || ensemble().into_iter().find(|(_, leads)| *leads)).0;
    let scale = site.spawn("scale job counters=4 --timeout 2m");
    process::signal(leader, Signal::KILL);
    Outcome::of(scale).succeeds();
    until("another leader", || ensemble().iter().any(|&(pid, leads)| leads && pid != leader));
    await_counts(&site);
    until("all to be live", || live(&app.reader()).len() == 6);
    assert_eq!(app.status()["services"]["counters"].as_array().unwrap().len(), 4);
    assert_eq!(app.column("counters", "restarts"), json!([0, 0, 0, 0]));
}
