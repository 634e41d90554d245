//! The recipes on a real store, through connections that lose a third of all commits' answers, some
//! before the commit has happened and some after.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic as tests do")]

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use futures::future::join_all;
use sateen_coord::{Backend, Client, Host, Session, StateLog};
use sateen_model::store::{Aspect, Found, Mark, Op, StoreError};
use sateen_model::{Epoch, LaunchId, Records};

type Result<T> = std::result::Result<T, StoreError>;

struct Lossy<T>(T, RefCell<Rng>);

#[async_trait(?Send)]
impl<B: Backend> Backend for Lossy<B> {
    async fn open(&self) -> Result<Box<dyn Session>> {
        let random = self.1.borrow_mut().fork();
        Ok(Box::new(Lossy(self.0.open().await?, RefCell::new(random))))
    }
}

#[async_trait(?Send)]
impl Session for Lossy<Box<dyn Session>> {
    fn id(&self) -> u64 {
        self.0.id()
    }

    fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    async fn renew(&self) -> Result<()> {
        self.0.renew().await
    }

    async fn close(&self) {
        self.0.close().await;
    }

    async fn read(&self, path: &str, aspect: Aspect, seen: Option<Mark>) -> Result<Option<Found>> {
        self.0.read(path, aspect, seen).await
    }

    async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        let (luck, lost) = (self.1.borrow_mut().u8(..30), StoreError::Lost("by design".into()));
        match luck {
            0..4 => Err(lost),
            4..9 => self.0.commit(ops).await.and(Err(lost)),
            // The client gives the session up, and the store keeps it.
            9 if matches!(ops, [Op::Create { .. }]) => {
                self.0.commit(ops).await.and(Err(StoreError::Expired))
            }
            _ => self.0.commit(ops).await,
        }
    }
}

/// `scenario` gets a way to make clients. No session expires in the store.
fn with_store(scenario: impl AsyncFnOnce(&dyn Fn(u64) -> Rc<Client>)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    Host::plant(&path).unwrap();
    let run = async {
        let host = Host::open(&path, Duration::from_secs(3600)).unwrap();
        let connect = |seed| {
            Client::start(Lossy(host.backend(), Rng::with_seed(seed).into()), LaunchId::default())
        };
        tokio::select! {
            () = scenario(&connect) => {}
            error = host.run() => panic!("{error}"),
            () = tokio::time::sleep(Duration::from_secs(120)) => panic!("it hangs"),
        }
    };
    sateen_wire::block_on(run).unwrap();
}

#[test]
fn a_lock_has_one_holder_and_leaves_no_entry_behind() {
    with_store(async |connect| {
        let last = Cell::new(0);
        let contend = async |seed| {
            let client = connect(seed);
            for _ in 0..50 {
                let claim = client.lock("l", thread::current().id()).unwrap();
                let fence = claim.won().await.unwrap().number();
                assert!(last.replace(fence) < fence);
                client.children("/").await.unwrap();
                assert_eq!(last.get(), fence);
                std::sync::Arc::into_inner(claim).unwrap().leave().await;
            }
        };
        join_all((0..4).map(contend)).await;
        assert!(connect(9).owned().await.unwrap().is_empty());
    });
}

#[test]
fn a_turn_that_was_missed_comes_again_and_a_lock_that_was_held_stays_lost() {
    with_store(async |connect| {
        let (client, other) = (connect(1), connect(2));
        let entries = async || other.children("/sateen/locks/l").await.unwrap();
        let expire = async || {
            let before = entries().await;
            other.discard(&format!("/sateen/locks/l/{}", before[0])).await.unwrap();
        };
        let claim = client.lock("l", thread::current().id()).unwrap();
        claim.entered().await.unwrap();
        expire().await;
        while entries().await.is_empty() {
            claim.entered().await.unwrap();
            tokio::task::yield_now().await;
        }
        let fence = claim.won().await.unwrap();
        expire().await;
        claim.lost(&fence).await;
        assert!(claim.won().await.unwrap_err().to_string().contains("lost while it was held"));
    });
}

#[test]
fn an_announcement_is_made_once_and_withdrawn() {
    with_store(async |connect| {
        let client = connect(1);
        for _ in 0..100 {
            let announcement = client.announce("web", "here").await.unwrap();
            assert_eq!(client.endpoints("web", &[]).await.unwrap().len(), 1);
            announcement.withdraw().await;
            assert_eq!(client.services().await.unwrap(), [""; 0]);
        }
    });
}

#[test]
fn a_leaders_state_passes_whole_to_the_next_and_the_last_can_write_no_more() {
    let records = |turn: usize| {
        let mut records = Records::default();
        records.put(format!("only in {}", turn % 7), &turn).unwrap();
        records
            .put("large", &"x".repeat(if turn % 50 < 2 { 1_500_000 + turn } else { 0 }))
            .unwrap();
        records
    };
    with_store(async |connect| {
        let mut superseded: Option<StateLog> = None;
        for (epoch, turns) in (1..).zip([0usize..51, 51..52, 52..200, 200..201]) {
            let client = connect(epoch);
            let claim = client.campaign("master").unwrap();
            let mut log =
                StateLog::take_over(client.clone(), claim.won().await.unwrap()).await.unwrap();
            assert_eq!(log.epoch(), Epoch(epoch));
            assert!(log.holds(&turns.start.checked_sub(1).map(records).unwrap_or_default()));
            if let Some(mut old) = superseded.take() {
                assert!(matches!(old.replace(records(999)).await, Err(StoreError::Conflict(..))));
            }
            for turn in turns {
                log.replace(records(turn)).await.unwrap();
            }
            assert!(client.children("/state").await.unwrap().len() < 150);
            superseded = Some(log);
            claim.leave().await;
        }
    });
}
