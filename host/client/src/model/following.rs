//! The thread that keeps a model fresh, through one run of its job after another.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use sateen_checkpoint::Checkpoint;
use sateen_credentials::Token;
use sateen_model::{Mode, READ_EVERY, Reading, Revision, TicketDigest};
use sateen_protocol::{Driver, unless};
use sateen_serving::{Caught, Draft, Follower, Loader, Snapshot};
use sateen_status::JobState;
use sateen_wire::{MasterStub, Network, Router, Way};
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout_at};

use super::shown::Shown;
use crate::session::{Entry, Role, Session};
use crate::{Address, Error, Result};

/// The time from one request for changes to the next. A row that changes in several steps of it is
/// sent once, and a step waits for half of it on average.
const PERIOD: Duration = Duration::from_millis(50);
/// How often it looks for another run of the job, or tries again to connect.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The servers outlive the master's last answer for a moment, and may have a last step to give.
const LAST_CALL: Duration = Duration::from_millis(500);

/// Dropping it ends the thread.
pub(super) struct Following {
    hurry: Arc<Notify>,
    _wanted: oneshot::Sender<()>,
}

impl Following {
    pub(super) fn start(job: Address, draft: Draft, shown: Arc<Shown>) -> Result<Self> {
        let (hurry, (wanted, unwanted)) = (Arc::new(Notify::new()), oneshot::channel());
        let mut state = State { job, draft, shown, hurry: hurry.clone(), run: None };
        let run = move || {
            if let Err(error) = sateen_wire::block_on(unless(unwanted, state.keep_following())) {
                state.shown.set_problem(Error::io(error));
            }
        };
        thread::Builder::new().name("sateen-follower".into()).spawn(run).map_err(Error::io)?;
        Ok(Self { hurry, _wanted: wanted })
    }

    /// Has it ask the servers at once.
    pub(super) fn hurry(&self) {
        self.hurry.notify_one();
    }
}

struct State {
    job: Address,
    draft: Draft,
    shown: Arc<Shown>,
    hurry: Arc<Notify>,
    run: Option<Run>,
}

/// What it knows of one run. That outlasts a lost connection, so that no copy is made anew.
struct Run {
    key: Key,
    /// A ticket's way knows where the job's processes have moved since it was written.
    entry: Entry,
    follower: Option<Follower>,
    /// The mode and the last revision that this run's servers have given.
    reached: Option<(Mode, Revision)>,
    has_ended: bool,
}

/// A run's id, and the token with which it is reached.
type Key = (u64, TicketDigest);

fn find(job: &Address) -> Result<(Key, Entry)> {
    let entry = job.entry(Role::Outsider)?;
    let token = entry.way.credentials().map_err(Error::io)?.token;
    Ok(((entry.terms.run_id, Token::digest(token.bytes())), entry))
}

impl State {
    async fn keep_following(&mut self) {
        loop {
            let Err(mut why) = self.follow_run().await;
            if let Err(error) = self.take_last_checkpoint(&why) {
                why = Error::Failed(format!(
                    "{why}, and its last checkpoint cannot be read: {error}"
                ));
            }
            self.shown.set_problem(why);
            sleep(LOOK_EVERY).await;
        }
    }

    async fn follow_run(&mut self) -> Result<Infallible> {
        let Self { job, draft, shown, hurry, run } = self;
        let (key, entry) = find(job)?;
        run.take_if(|run| run.key != key);
        let run =
            run.get_or_insert(Run { key, entry, follower: None, reached: None, has_ended: false });
        let is_replaced = || find(job).is_ok_and(|(other, _)| other != key);
        let replaced = || {
            Error::Failed(format!(
                "the job `{}` has begun another run",
                job.name().unwrap_or_default()
            ))
        };
        let watch = async {
            while !is_replaced() {
                sleep(LOOK_EVERY).await;
            }
        };
        let follow = async {
            let Entry { way, terms, maps, .. } = &run.entry;
            let credentials = way.credentials().map_err(Error::io)?;
            let entry = Entry {
                way: way.clone(),
                terms: terms.clone(),
                role: Role::Outsider,
                maps: maps.clone(),
            };
            let (session, welcome) = Session::join(entry).await?;
            // A job's folder leads to whichever run is there, whose journals are not this one's.
            if is_replaced() {
                return Err(replaced());
            }
            let sharding = welcome.map.ok_or_else(Error::no_servers)?.sharding();
            let follower = run
                .follower
                .get_or_insert_with(|| Follower::new(welcome.mode, sharding, terms.seed, draft));
            let router = Router::new(Network::for_bulk(credentials), maps.clone());
            let rounds = async {
                loop {
                    let (began, then) = (Instant::now(), router.driver().now());
                    let caught = follower.catch_up(&router, draft).await.map_err(Error::refused)?;
                    let Caught { snapshot, as_of, .. } = caught;
                    match run.reached.is_none().then(|| unready(&snapshot, shown)).flatten() {
                        Some(why) => shown.set_problem(why),
                        None => {
                            run.reached = Some((welcome.mode, snapshot.revision()));
                            shown.show_live(snapshot, began + as_of.saturating_sub(then));
                        }
                    }
                    let _ = timeout_at((began + PERIOD).into(), hurry.notified()).await;
                }
            };
            tokio::select! {
                failed = rounds => failed,
                ended = follow_maps(&session) => ended,
                never = keep_telling(&session, shown) => match never {},
            }
        };
        unless(watch, follow).await.unwrap_or_else(|| Err(replaced()))
    }

    /// Once a job whose folder is here has ended, shows the checkpoint with which it did.
    fn take_last_checkpoint(&mut self, why: &Error) -> sateen_checkpoint::Result<()> {
        let Some(run @ Run { has_ended: false, .. }) = &mut self.run else { return Ok(()) };
        let Way::Folder(dir) = &run.entry.way else { return Ok(()) };
        let Some(status) = dir.status().ok().filter(|it| it.state.is_final()) else {
            return Ok(());
        };
        run.has_ended = true;
        let Some(path) = status.checkpoint.or_else(|| dir.stored_job().ok()?.resume) else {
            return Ok(());
        };
        let checkpoint = Checkpoint::open(&path)?;
        let position = &checkpoint.manifest().position;
        let saved = Revision { step: position.step, amendments: position.amendments };
        let is_due = run.reached.is_none_or(|(mode, shown)| match mode {
            Mode::Sync if saved == shown && saved.step > 0 => false,
            // A job that was killed has nothing newer, but one that completed may have gone back.
            _ => saved >= shown || status.state == JobState::Completed,
        });
        if is_due {
            run.follower = None;
            let snapshot = Loader::default().load(&checkpoint, &mut self.draft)?;
            self.shown.show_saved(snapshot, &checkpoint, Some(why.clone()));
        }
        Ok(())
    }
}

/// Why the first snapshot of a run cannot yet take the place of what is `shown`.
fn unready(first: &Snapshot, shown: &Shown) -> Option<Error> {
    let old = shown.read(|it| it.snapshot.clone());
    let name = (first.revision().step == 0).then(|| old.lacking_in(first))??;
    Some(Error::Failed(format!("the job has begun afresh, and has not opened `{name}` yet")))
}

/// Tells the master how old the model is, under the name of this machine and process.
async fn keep_telling(session: &Session, shown: &Shown) -> Infallible {
    let name = format!("{}:{}", sateen_machine::host_name(), process::id());
    loop {
        let fresh = shown.read(|it| Some((it.snapshot.revision().step, it.confirmed?)));
        if let Some((step, (at, age))) = fresh {
            let age = age + at.elapsed();
            session.tell_reading(Reading::Follower { name: name.clone(), step, age }).await;
        }
        sleep(if fresh.is_some() { READ_EVERY } else { PERIOD }).await;
    }
}

/// Takes in the master's shard maps, until the job ends or cannot be reached.
async fn follow_maps(session: &Session) -> Result<Infallible> {
    loop {
        let known = session.maps.map().map_err(Error::refused)?.epoch();
        let later = async |master: &MasterStub| master.shard_map(&session.owner, known).await;
        match session.await_master(later).await {
            Ok(map) => session.maps.offer(map),
            Err(ended) => {
                sleep(LAST_CALL).await;
                return Err(ended);
            }
        }
    }
}
