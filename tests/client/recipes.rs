//! Discovery, elections and locks, on both stores.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use sateen_client::{Creation, Endpoint, Error, Op};
use serde_json::json;

use crate::control::store::{GLANCE, idle};
use crate::harness::process::{self, Paused, Signal};
use crate::harness::{
    App, Backend, GATED, PATIENCE, SGD, Site, assert_contains, eventually, example,
    on_both_backends, until,
};

on_both_backends!(
    announcements_are_discovered_watched_and_listed,
    servers_publish_themselves_through_discovery,
    candidates_lead_in_turn_under_rising_fences,
    a_lock_is_reentrant_for_its_thread_alone,
    holders_of_a_lock_exclude_each_other,
    what_an_ended_container_held_passes_on_at_once,
    a_client_that_outlives_its_container_gives_up_its_session,
    no_count_is_lost_when_holders_and_masters_are_paused_or_killed,
);

fn addresses(endpoints: &[Endpoint]) -> Vec<String> {
    endpoints.iter().map(|it| format!("{}/{} {}", it.group, it.instance, it.address)).collect()
}

fn announcements_are_discovered_watched_and_listed(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    let (first, second) = (app.connect("g/0"), app.connect("g/1"));
    let mut web = app.reader().discover("web").unwrap();
    assert_eq!(web.current(), &[]);
    let _later = second.announce("web", "b:2").unwrap();
    assert_eq!(addresses(web.wait().unwrap()), ["g/1 b:2"]);
    let earlier = first.announce("web", "a:1").unwrap();
    let _other = first.announce("db", "c:3").unwrap();
    assert_eq!(addresses(web.wait().unwrap()), ["g/0 a:1", "g/1 b:2"]);
    assert_eq!(web.wait_for(GLANCE).unwrap(), None);

    drop(earlier);
    let listed = json!({
        "db": [{"container": "g/0", "address": "c:3"}],
        "web": [{"container": "g/1", "address": "b:2"}],
    });
    assert_eq!(app.status()["services"], listed);
    assert_eq!(addresses(web.wait().unwrap()), ["g/1 b:2"]);
    assert_contains(site.sateen("status job").succeeds(), "web      g/1        b:2");

    for (service, address, why) in [
        ("a/b", "x", "is not a name"),
        ("web", "", "one line of 1 to"),
        ("servers", "x", "the parameter servers'"),
    ] {
        assert!(
            matches!(first.announce(service, address), Err(Error::Invalid(it)) if it.contains(why))
        );
    }
    let many = Vec::from_iter(std::iter::from_fn(|| second.announce("many", "x").ok()).take(200));
    assert_contains(second.announce("many", "x").err().unwrap(), "can have 128 announcements");
    assert_eq!(first.discover("many").unwrap().current().len(), many.len());
}

fn servers_publish_themselves_through_discovery(backend: Backend) {
    let site = Site::new();
    let job = site.start(2, 1, &[&backend.setting(), SGD]);
    let found = job.reader().discover("servers").unwrap().into_current();
    assert!(found.iter().map(|it| &it.address).eq(&crate::data::protocol::addresses(&job)));
    assert_eq!(job.status()["services"]["servers"][1]["container"], "servers/1");
}

fn candidates_lead_in_turn_under_rising_fences(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    let mut leader = app.reader().leader("chief").unwrap();
    assert_eq!(leader.current(), &None);
    let mut line =
        Vec::from(["g/2", "g/0", "g/1"].map(|it| app.connect(it).campaign("chief").unwrap()));
    let mut last = 0;
    for instance in [2, 0, 1] {
        let fence = line[0].wait_to_lead(PATIENCE).unwrap().unwrap();
        assert!(fence.number() > last && line[0].leads().as_ref() == Some(&fence));
        last = fence.number();
        assert!(line[1..].iter().all(|it| it.wait_to_lead(GLANCE).unwrap().is_none()));
        let seen = leader.wait().unwrap().as_ref().unwrap();
        assert_eq!((seen.instance, seen.fence), (instance, last));
        drop(line.remove(0));
    }
    assert_eq!(leader.wait().unwrap(), &None);
    let candidacy = app.reader().campaign("chief").unwrap();
    assert!(candidacy.leads().unwrap().number() > last);
}

fn a_lock_is_reentrant_for_its_thread_alone(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "training.timeout = '5s'");
    let (job, other) = (app.connect("g/0"), app.connect("g/1"));
    let is_free = || other.try_lock("l", Duration::ZERO).unwrap().is_some();
    let (outer, inner) = (job.lock("l").unwrap(), job.lock("l").unwrap());
    let fence = outer.fence().clone();
    assert_eq!(inner.fence(), &fence);
    thread::scope(|scope| {
        _ = scope.spawn(|| assert!(job.try_lock("l", GLANCE).unwrap().is_none()))
    });
    assert!(matches!(other.lock("l"), Err(Error::TimedOut(why)) if why.contains("the lock `l`")));
    drop(outer);
    assert!(inner.is_held() && !is_free());
    job.store().commit(&[fence.check(), Op::create("/a", "", Creation::Persistent)]).unwrap();
    drop(inner);
    assert!(matches!(job.store().commit(&[fence.check()]), Err(Error::Conflict { .. })));
    assert!(is_free());
    assert_eq!(job.store().children("/sateen/locks").unwrap(), Some(vec![]));
}

fn holders_of_a_lock_exclude_each_other(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    let (jobs, fences) = ([app.connect("g/0"), app.connect("g/1")], Mutex::new(Vec::new()));
    let hold = |job: &sateen_client::Job| {
        let lock = job.lock("l").unwrap();
        let mut fences = fences.try_lock().expect("two hold the lock");
        job.store().commit(&[lock.fence().check()]).unwrap();
        fences.push(lock.fence().number());
    };
    thread::scope(|scope| {
        for job in jobs.iter().chain(&jobs) {
            scope.spawn(|| (0..25).for_each(|_| hold(job)));
        }
    });
    let fences = fences.into_inner().unwrap();
    assert!(fences.len() == 100 && fences.is_sorted_by(|a, b| a < b), "{fences:?}");
}

fn what_an_ended_container_held_passes_on_at_once(backend: Backend) {
    let site = Site::new();
    let app = counters(&site, backend, "coordination.session_timeout = '1h'");
    await_counts(&site);
    let reader = app.reader();
    let leader = || reader.leader("reporter").unwrap().into_current().unwrap();
    let first = leader();
    let container = format!("counters/{}", first.instance);
    let pid = app.pid(&container);
    process::signal(pid, Signal::KILL);
    app.when(&container, |it| it["restarts"] == 1);
    await_counts(&site);
    until("another leader", || leader().fence > first.fence);
    let announced = reader.discover("counters").unwrap().into_current();
    assert!(
        announced.len() == 3 && announced.iter().all(|it| it.address != format!("process {pid}"))
    );
    assert_eq!(live(&reader).iter().filter(|it| **it == container).count(), 1);
}

fn a_client_that_outlives_its_container_gives_up_its_session(backend: Backend) {
    let site = Site::new();
    let file =
        format!("coordination.heartbeat_timeout = '4s'\ngroups.g = {{ {GATED}, instances = 2 }}");
    let app = site.app(&(backend.setting() + &file));
    let stray = app.connect("g/0");
    let _announcement = stray.announce("web", "a:1").unwrap();
    app.end("g/0", 0);
    assert_contains(
        eventually("a refusal", || stray.store().get("/").err()),
        "this launch of g/0 has ended",
    );
    until("its announcement to end", || app.reader().discover("web").unwrap().current().is_empty());
}

/// Three instances of the example, which never reach their target.
pub(crate) fn counters<'a>(site: &'a Site, backend: Backend, settings: &str) -> App<'a> {
    let program = example("turns");
    site.app(&format!(
        "{}{settings}\ngroups.counters = {{ command = ['{program}'], instances = 3, env.TARGET = '999999999' }}",
        backend.setting()
    ))
}

/// By count, the fence that it was made under and the instance that made it.
fn counts(site: &Site) -> BTreeMap<u64, (u64, u64)> {
    let mut counts = BTreeMap::new();
    for line in site.json_lines("logs job counters") {
        let Some(rest) = line["text"].as_str().unwrap().strip_prefix("counted ") else { continue };
        let (count, fence) = rest.split_once(" under fence ").unwrap();
        let made = (fence.parse().unwrap(), line["instance"].as_u64().unwrap());
        assert_eq!(counts.insert(count.parse().unwrap(), made), None, "{count} was counted twice");
    }
    counts
}

/// Returns when each counter has counted again, with all counts so far under rising fences.
pub(crate) fn await_counts(site: &Site) {
    let before = counts(site).into_keys().next_back().unwrap_or(0);
    let all = eventually("every counter to count", || {
        let all = counts(site);
        let has_counted = |instance| all.range(before + 1..).any(|(_, made)| made.1 == instance);
        (0..3).all(has_counted).then_some(all)
    });
    assert!(all.values().is_sorted_by(|a, b| a.0 < b.0), "a fence did not rise");
}

/// The owners of the live entries, as `GROUP/ID`.
pub(crate) fn live(job: &sateen_client::Job) -> Vec<String> {
    let names = job.store().children("/sateen/live").unwrap().unwrap_or_default();
    names.iter().map(|name| Vec::from_iter(name.split('@').take(2)).join("/")).collect()
}

fn no_count_is_lost_when_holders_and_masters_are_paused_or_killed(backend: Backend) {
    let site = Site::new();
    let timeouts = "coordination.session_timeout = '3s'\ncoordination.heartbeat_timeout = '5m'";
    let app = counters(&site, backend, timeouts);
    let reader = app.reader();
    let is_whole = || {
        let (live, announced) =
            (live(&reader), reader.discover("counters").unwrap().into_current());
        live.len() == 3 + app.masters().len() && announced.len() == 3
    };
    await_counts(&site);
    until("all to be live", is_whole);

    let paused = Paused::new(app.pid("counters/1"));
    until("its session to expire", || !live(&reader).contains(&"counters/1".into()));
    assert_eq!(reader.discover("counters").unwrap().current().len(), 2);
    drop(paused);
    await_counts(&site);
    until("its entries to come back", is_whole);

    app.replace_master();
    await_counts(&site);
    process::signal(app.pid("counters/2"), Signal::KILL);
    app.when("counters/2", |it| it["restarts"] == 1);
    await_counts(&site);
    until("the new entries to replace the old", is_whole);
    assert_eq!(app.column("counters", "restarts"), json!([0, 0, 1]));
}
