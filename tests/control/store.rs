//! What both coordination stores must do.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use sateen_client::{Conflict, Creation, Error, Op, Store};
use sateen_model::LaunchId;
use sateen_model::store::{MAX_COMMIT_BYTES, StoreError};
use sateen_wire::block_on;

use crate::harness::{App, Backend, IDLE, Site, assert_contains, on_both_backends, until};

use Creation::{Ephemeral, EphemeralSequential, Persistent, Sequential};

on_both_backends!(
    entries_are_created_set_and_deleted_by_version,
    a_commit_is_all_or_nothing,
    sequential_entries_are_numbered_by_their_parent,
    ephemeral_entries_end_with_their_session,
    watches_follow_data_and_children,
    bad_paths_and_large_commits_are_refused,
    concurrent_compare_and_set_loses_no_increment,
    entries_sessions_and_watches_outlive_the_master,
    a_silent_session_expires_and_its_client_opens_another,
);

/// Long enough for a round trip, where nothing is expected to come.
pub(crate) const GLANCE: Duration = Duration::from_millis(50);

pub(crate) fn idle<'a>(site: &'a Site, backend: Backend, settings: &str) -> App<'a> {
    site.app(&format!("{}{settings}\ngroups.g = {{ {IDLE}, instances = 3 }}", backend.setting()))
}

#[track_caller]
fn conflict(store: &Store, ops: &[Op]) -> (String, Conflict) {
    match store.commit(ops) {
        Err(Error::Conflict { path, conflict }) => (path, conflict),
        other => panic!("{other:?} is no conflict"),
    }
}

fn text(store: &Store, path: &str) -> Option<(String, u32)> {
    store.get(path).unwrap().map(|entry| (String::from_utf8(entry.data).unwrap(), entry.version))
}

fn entries_are_created_set_and_deleted_by_version(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    let (store, other) = (app.reader().store(), app.connect("g/0").store());
    assert_eq!((text(&store, "/a"), store.children("/a").unwrap()), (None, None));
    assert_eq!(store.commit(&[Op::create("/a", "one", Persistent)]).unwrap(), ["/a"]);
    assert_eq!(text(&other, "/a"), Some(("one".into(), 0)));
    other.commit(&[Op::set("/a", "two", Some(0)), Op::create("/a/größe", "", Persistent)]).unwrap();
    assert_eq!(text(&store, "/a"), Some(("two".into(), 1)));
    assert_eq!(store.children("/a").unwrap().unwrap(), ["größe"]);

    for (op, expected) in [
        (Op::create("/a", "", Persistent), Conflict::Exists),
        (Op::create("/b/c", "", Persistent), Conflict::Missing),
        (Op::set("/a", "", Some(0)), Conflict::Version),
        (Op::set("/b", "", None), Conflict::Missing),
        (Op::delete("/a", Some(0)), Conflict::Version),
        (Op::delete("/a", Some(1)), Conflict::HasChildren),
        (Op::check("/a", Some(2)), Conflict::Version),
        (Op::check("/b", None), Conflict::Missing),
    ] {
        assert_eq!(conflict(&store, std::slice::from_ref(&op)), (op.path().into(), expected));
    }
    store.commit(&[Op::delete("/a/größe", None), Op::delete("/a", Some(1))]).unwrap();
    assert_eq!(text(&other, "/a"), None);
}

fn a_commit_is_all_or_nothing(backend: Backend) {
    let site = Site::new();
    let store = idle(&site, backend, "").reader().store();
    store.commit(&[Op::create("/a", "old", Persistent)]).unwrap();
    let mut ops = vec![
        Op::set("/a", "new", Some(0)),
        Op::create("/a/n-", "", Sequential),
        Op::check("/a", Some(1)),
        Op::delete("/missing", None),
    ];
    assert_eq!(conflict(&store, &ops), ("/missing".into(), Conflict::Missing));
    assert_eq!(
        (text(&store, "/a"), store.children("/a").unwrap()),
        (Some(("old".into(), 0)), Some(vec![]))
    );
    ops.pop();
    assert_eq!(store.commit(&ops).unwrap(), ["/a/n-0000000000"]);
    assert_eq!(store.commit(&[]).unwrap(), [""; 0]);
}

fn sequential_entries_are_numbered_by_their_parent(backend: Backend) {
    let site = Site::new();
    let store = idle(&site, backend, "").reader().store();
    let create = |path: &str, how| store.commit(&[Op::create(path, "", how)]).unwrap().remove(0);
    create("/q", Persistent);
    assert_eq!(create("/q/x", Sequential), "/q/x0000000000");
    create("/q/plain", Persistent);
    store.commit(&[Op::delete("/q/x0000000000", None)]).unwrap();
    assert_eq!(create("/q/a", EphemeralSequential), "/q/a0000000002");
}

fn ephemeral_entries_end_with_their_session(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "coordination.session_timeout = '1h'");
    let (owner, other) = (app.reader().store(), app.reader().store());
    owner.commit(&[Op::create("/e", "", Ephemeral), Op::create("/p", "", Persistent)]).unwrap();
    assert!(other.get("/e").unwrap().unwrap().ephemeral);
    assert_eq!(
        conflict(&other, &[Op::create("/e/c", "", Persistent)]).1,
        Conflict::EphemeralParent
    );
    let mut watch = other.watch("/e").unwrap();
    drop(owner);
    assert_eq!(watch.wait().unwrap(), &None);
    assert!(!other.get("/p").unwrap().unwrap().ephemeral);
}

fn watches_follow_data_and_children(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    let (store, watcher) = (app.reader().store(), app.reader().store());
    let (mut data, mut children) =
        (watcher.watch("/w").unwrap(), watcher.watch_children("/w").unwrap());
    let none = || Some(Vec::<String>::new());
    for (op, new_data, new_children) in [
        (Op::create("/w", "a", Persistent), Some(Some("a")), Some(none())),
        (Op::set("/w", "b", None), Some(Some("b")), None),
        (Op::create("/w/c", "", Persistent), None, Some(Some(vec!["c".into()]))),
        (Op::set("/w/c", "x", None), None, None),
        (Op::delete("/w/c", None), None, Some(none())),
        (Op::delete("/w", None), Some(None), Some(None)),
    ] {
        let limit = |expected: bool| if expected { Duration::MAX } else { GLANCE };
        thread::scope(|scope| {
            scope.spawn(|| {
                let seen = data.wait_for(limit(new_data.is_some())).unwrap();
                let seen =
                    seen.map(|entry| entry.as_ref().map(|it| str::from_utf8(&it.data).unwrap()));
                assert_eq!(seen, new_data);
            });
            store.commit(&[op]).unwrap();
            // This one begins to wait only after the change.
            assert_eq!(
                children.wait_for(limit(new_children.is_some())).unwrap(),
                new_children.as_ref()
            );
        });
    }
}

fn bad_paths_and_large_commits_are_refused(backend: Backend) {
    let site = Site::new();
    let store = idle(&site, backend, "").reader().store();
    let refusal = |ops: &[Op]| match store.commit(ops) {
        Err(Error::Invalid(why)) => why,
        other => panic!("{other:?} is no refusal"),
    };
    let long = format!("/{}", "n".repeat(256));
    for path in ["", "a", "/a/", "//a", "/a/../b", "/.", "/a\0", "/a\nb", "/🙂", &long] {
        assert_contains(refusal(&[Op::create(path, "", Persistent)]), "is not a path such as");
        assert_contains(store.get(path).unwrap_err(), "is not a path such as");
    }
    assert_contains(refusal(&[Op::delete("/", None)]), "the root");
    assert_contains(refusal(&[Op::set("/sateen/live", "", None)]), "is Sateen's own");
    assert_contains(refusal(&[Op::check("/", Some(u32::MAX))]), "a version is at most");
    assert_contains(refusal(&vec![Op::check("/", None); 129]), "128 operations");
    assert_contains(
        refusal(&[Op::create("/big", vec![7; MAX_COMMIT_BYTES], Persistent)]),
        "900000 bytes",
    );

    let part = |number| {
        Op::create(format!("/{number:03}"), vec![7; MAX_COMMIT_BYTES / 128 - 4], Persistent)
    };
    store.commit(&Vec::from_iter((0..128).map(part))).unwrap();
    store.commit(&[Op::create("/big", vec![7; MAX_COMMIT_BYTES - 4], Persistent)]).unwrap();
    assert_eq!(store.get("/big").unwrap().unwrap().data.len(), MAX_COMMIT_BYTES - 4);
}

fn concurrent_compare_and_set_loses_no_increment(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "");
    app.reader().store().commit(&[Op::create("/n", "0", Persistent)]).unwrap();
    let increment = |store: &Store| {
        let (count, version) = text(store, "/n").unwrap();
        store
            .commit(&[Op::set(
                "/n",
                (count.parse::<u32>().unwrap() + 1).to_string(),
                Some(version),
            )])
            .ok()
    };
    thread::scope(|scope| {
        for store in [(); 4].map(|()| app.reader().store()) {
            scope.spawn(move || {
                std::iter::repeat_with(|| increment(&store)).flatten().take(25).count()
            });
        }
    });
    assert_eq!(text(&app.reader().store(), "/n"), Some(("100".into(), 100)));
}

fn entries_sessions_and_watches_outlive_the_master(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "coordination.session_timeout = '1m'");
    let (owner, other) = (app.reader().store(), app.reader().store());
    owner
        .commit(&[
            Op::create("/p", "kept", Persistent),
            Op::create("/p/e", "", EphemeralSequential),
        ])
        .unwrap();
    let mut children = other.watch_children("/p").unwrap();
    thread::scope(|scope| {
        let change = scope.spawn(|| children.wait().unwrap().clone().unwrap());
        app.replace_master();
        assert_eq!(text(&owner, "/p"), Some(("kept".into(), 0)));
        owner.commit(&[Op::create("/p/e", "", Sequential)]).unwrap();
        assert_eq!(change.join().unwrap(), ["e0000000000", "e0000000001"]);
    });
    drop(owner);
    assert_eq!(children.wait().unwrap().clone().unwrap(), ["e0000000001"]);
}

/// A client whose thread is blocked is as silent as a paused process.
fn a_silent_session_expires_and_its_client_opens_another(backend: Backend) {
    let site = Site::new();
    let app = idle(&site, backend, "coordination.session_timeout = '3s'");
    let (dir, other) = (app.dir(), app.reader());
    let ((pause, paused), (wake, woken)) = (mpsc::channel(), mpsc::channel());
    let sleeper = thread::spawn(move || {
        block_on(async {
            let config = dir.stored_job().unwrap().job.coordination;
            let client =
                sateen_coord::connect(&sateen_wire::Way::Folder(dir), &config, LaunchId::default())
                    .unwrap();
            client.commit(&[Op::create("/e", "", Ephemeral)]).await.unwrap();
            let _announcement = client.announce("web", "here").await.unwrap();
            let lock = client.lock("l", thread::current().id()).unwrap();
            let candidacy = client.campaign("e").unwrap();
            let (held, led) = (lock.won().await.unwrap(), candidacy.won().await.unwrap());
            pause.send(held.number()).unwrap();
            woken.recv().unwrap();

            assert_eq!((lock.fence(), candidacy.fence()), (None, None));
            let write = client.commit(&[held.check(), Op::create("/late", "", Persistent)]).await;
            assert_eq!(write, Err(StoreError::Conflict(0, Conflict::Missing)));
            assert_contains(lock.won().await.unwrap_err(), "the lock was lost");
            assert!(candidacy.won().await.unwrap().number() > led.number());
            let mut seen = client.discover("web", None).await.unwrap();
            if seen.value.is_empty() {
                seen = client.discover("web", Some(&seen)).await.unwrap();
            }
            assert_eq!((&*seen.value[0].address, client.get("/e").await.unwrap()), ("here", None));
        })
    });
    let earlier = paused.recv().unwrap();
    let lock = other.lock("l").unwrap();
    assert!(lock.fence().number() > earlier);
    until("the announcement to end", || other.discover("web").unwrap().current().is_empty());
    wake.send(()).unwrap();
    sleeper.join().unwrap().unwrap();
}

/// A machine that is lost closes none of its connections. A relay that stops stands in for it.
#[test]
fn calls_to_the_store_leave_a_silent_master_for_the_next() {
    let site = Site::new();
    let app = idle(&site, Backend::Embedded, "");
    let (real, file) = (app.dir().master_address().unwrap(), app.dir().address_file());
    let (relay, is_lost) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicBool::new(false)));
    fs::write(&file, relay.local_addr().unwrap().to_string()).unwrap();
    let (master, lost) = (real.clone(), is_lost.clone());
    thread::spawn(move || {
        for caller in relay.incoming().flatten() {
            let ends = [caller, TcpStream::connect(&master).unwrap()];
            for way in [[0, 1], [1, 0]] {
                let ([mut from, mut to], lost) =
                    (way.map(|it| ends[it].try_clone().unwrap()), lost.clone());
                thread::spawn(move || {
                    let mut bytes = [0; 4096];
                    while let Ok(count @ 1..) = from.read(&mut bytes) {
                        let _ = lost.load(SeqCst) || to.write_all(&bytes[..count]).is_ok();
                    }
                });
            }
        }
    });
    let reader = app.reader();
    reader.store().commit(&[Op::create("/e", "", Persistent)]).unwrap();
    is_lost.store(true, SeqCst);
    fs::write(&file, real).unwrap();
    assert!(reader.store().get("/e").unwrap().is_some());
}
