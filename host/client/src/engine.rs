//! Runs the connections to the servers, on whichever thread waits for them.
//!
//! A hand-off between threads costs as much as a small call. So a caller that must wait takes the
//! *seat*, and reads and writes the sockets itself, for all callers. A relief thread takes the seat
//! only when work is left and no caller comes, as for a prefetch behind a long computation.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::future::{Either, LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use sateen_credentials::Credentials;
use sateen_protocol::{Client, Courier, Maps, unless};
use sateen_wire::{Network, Router, stay_awake};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Mutex, Notify};
use tokio::task::coop::unconstrained;
use tokio::time::timeout;

use crate::waiting::until;
use crate::{Error, Result};

/// The relief thread looks this often for work that no caller has taken up since its last look.
/// Until then, a step's pulls or pushes can gather into one frame.
const LOOK_EVERY: Duration = Duration::from_micros(500);

pub(crate) struct Engine {
    shared: Arc<Shared>,
    relief: Thread,
}

struct Shared {
    client: Arc<Client>,
    seat: Mutex<Option<Seat>>,
    /// Notified when a caller wants the seat.
    wanted: Notify,
    /// The number of times that a caller has had the seat.
    turns: AtomicU64,
    /// The number of waiting callers that cannot take the seat, since they run in an async runtime.
    passengers: AtomicUsize,
    is_relief_asleep: AtomicBool,
    /// Whether there is work that no caller will wait for soon.
    is_handed_over: AtomicBool,
}

struct Seat {
    /// The courier, its tasks and its connections. They end when the client is closed.
    work: Option<LocalBoxFuture<'static, ()>>,
    runtime: Runtime,
}

// SAFETY: `work` is not `Send` only because it holds `Rc`s. All of them are made inside it, and
// none leaves it or is kept in a thread-local: it talks to other threads only through `Client` and
// `Maps`, which are `Sync`, and it spawns on no `LocalSet`. So they all move together, under the
// seat's lock. Without a hand-off between threads, one row is pulled 1.8 times as often.
#[allow(unsafe_code)]
unsafe impl Send for Seat {}

impl Engine {
    pub(crate) fn start(
        client: &Arc<Client>,
        (credentials, maps): (Credentials, Arc<Maps>),
        limit: Duration,
    ) -> Result<Self> {
        let work = Some(work(client.clone(), credentials, maps, limit).boxed_local());
        let seat = Seat { work, runtime: sateen_wire::new_runtime().map_err(Error::io)? };
        let shared = Arc::new(Shared {
            client: client.clone(),
            seat: Some(seat).into(),
            wanted: Notify::new(),
            turns: 0.into(),
            passengers: 0.into(),
            is_relief_asleep: false.into(),
            is_handed_over: false.into(),
        });
        let (own, thread) = (shared.clone(), thread::Builder::new().name("sateen-relief".into()));
        let relief = thread.spawn(move || own.relieve()).map_err(Error::io)?.thread().clone();
        Ok(Self { shared, relief })
    }

    /// Waits for one of the client's futures. An interruption drops it.
    pub(crate) fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        // A caller that runs in a tokio task never yields here, so its budget would not be refilled.
        let mut future = pin!(unconstrained(future));
        let outcome = match future.as_mut().now_or_never() {
            Some(value) => Ok(value),
            None => until(|limit| {
                let outcome = self.wait_for(future.as_mut(), limit);
                self.call_relief();
                outcome
            }),
        };
        self.call_relief();
        outcome
    }

    /// Sends what has gathered if it fills a frame, so that the servers can begin with it.
    pub(crate) fn send_full_frames(&self) {
        if self.shared.client.has_full_frame()
            && Handle::try_current().is_err()
            && let Ok(mut seat) = self.shared.seat.try_lock()
        {
            self.shared.turns.fetch_add(1, SeqCst);
            seat.iter_mut().for_each(Seat::run_ready);
            drop(seat);
            self.call_relief();
        }
    }

    /// Has the relief thread send what has gathered if it fills a frame, while the caller computes.
    pub(crate) fn hand_over(&self) {
        if self.shared.client.has_full_frame() && !self.shared.is_handed_over.swap(true, SeqCst) {
            self.relief.unpark();
        }
        self.call_relief();
    }

    fn wait_for<F: Future>(&self, mut future: Pin<&mut F>, limit: Duration) -> Option<F::Output> {
        let Shared { seat, wanted, turns, passengers, .. } = &*self.shared;
        if Handle::try_current().is_ok() {
            passengers.fetch_add(1, SeqCst);
            self.relief.unpark();
            let outcome = park_on(future, limit);
            passengers.fetch_sub(1, SeqCst);
            return outcome;
        }
        let mut seat = match seat.try_lock() {
            Ok(seat) => seat,
            Err(_) => {
                wanted.notify_waiters();
                match park_on(select(future.as_mut(), pin!(seat.lock())), limit)? {
                    Either::Left((value, _)) => return Some(value),
                    Either::Right((seat, _)) => seat,
                }
            }
        };
        turns.fetch_add(1, SeqCst);
        // The seat is empty once the client is closed, and then no future waits for it.
        let Some(seat) = &mut *seat else { return park_on(future, limit) };
        seat.run_until(async { timeout(limit, unless(stay_awake(), future)).await.ok().flatten() })
    }

    fn call_relief(&self) {
        if self.shared.client.is_busy() && self.shared.is_relief_asleep.swap(false, SeqCst) {
            self.relief.unpark();
        }
    }

    /// Fails all that is under way, and closes the connections.
    pub(crate) fn close(&self) {
        self.shared.client.close();
        self.relief.unpark();
    }
}

impl Shared {
    fn relieve(&self) {
        // The number of turns at the last look, and whether there was work then.
        let mut last = (0, false);
        while !self.client.is_closed() {
            let now = (self.turns.load(SeqCst), self.client.is_busy());
            let is_quiet = std::mem::replace(&mut last, now) == now;
            let has_passengers = || self.passengers.load(SeqCst) > 0;
            let wanted = self.wanted.notified();
            let is_handed_over = self.is_handed_over.swap(false, SeqCst);
            if (has_passengers() || ((is_quiet || is_handed_over) && now.1))
                && let Ok(mut seat) = self.seat.try_lock()
            {
                let is_needed = || self.client.is_busy() || has_passengers();
                let is_over = || !is_needed() || self.client.is_closed();
                let over = poll_fn(|_| if is_over() { Poll::Ready(()) } else { Poll::Pending });
                seat.as_mut().map(|seat| seat.run_until(unless(wanted, over)));
            } else if is_quiet {
                // There is no work, or a caller has the seat for long. Whoever leaves work calls.
                self.is_relief_asleep.store(true, SeqCst);
                if !self.client.is_busy() || self.seat.try_lock().is_err() {
                    thread::park();
                }
                self.is_relief_asleep.store(false, SeqCst);
            } else {
                thread::park_timeout(LOOK_EVERY);
            }
        }
        drop(self.seat.blocking_lock().take());
    }
}

impl Seat {
    fn poll(work: &mut Option<LocalBoxFuture<'static, ()>>, context: &mut Context<'_>) {
        work.take_if(|work| work.poll_unpin(context).is_ready());
    }

    /// Works until `future` ends, which is polled after each stretch of work.
    fn run_until<T>(&mut self, future: impl Future<Output = T>) -> T {
        let (Self { work, runtime }, mut future) = (self, pin!(future));
        runtime.block_on(poll_fn(|context| {
            Self::poll(work, context);
            future.as_mut().poll(context)
        }))
    }

    /// Works until all tasks wait.
    fn run_ready(&mut self) {
        struct Woken(AtomicBool);
        impl Wake for Woken {
            fn wake(self: Arc<Self>) {
                self.0.store(true, SeqCst);
            }
        }
        let (woken, _entered) = (Arc::new(Woken(true.into())), self.runtime.enter());
        while woken.0.swap(false, SeqCst) {
            Self::poll(&mut self.work, &mut Context::from_waker(&woken.clone().into()));
        }
    }
}

/// The courier, with all the tasks that it spawns.
async fn work(client: Arc<Client>, credentials: Credentials, maps: Arc<Maps>, limit: Duration) {
    let (spawned, mut tasks) = (Rc::new(RefCell::new(Vec::new())), FuturesUnordered::new());
    // A task is spawned only while another is polled, so the loop below finds it.
    let inbox = Rc::downgrade(&spawned);
    let spawn = move |task| _ = inbox.upgrade().map(|inbox| inbox.borrow_mut().push(task));
    let router = Router::new(Network::for_bulk(credentials).spawning(spawn), maps);
    let mut courier = pin!(Courier::run(&client, router, limit));
    poll_fn(|context| {
        if courier.poll_unpin(context).is_ready() {
            return Poll::Ready(());
        }
        loop {
            tasks.extend(spawned.take());
            let has_ended = matches!(tasks.poll_next_unpin(context), Poll::Ready(Some(())));
            if !has_ended && spawned.borrow().is_empty() {
                return Poll::Pending;
            }
        }
    })
    .await;
}

/// Waits for `future` without a runtime. Returns `None` after `limit`.
fn park_on<T>(future: impl Future<Output = T>, limit: Duration) -> Option<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, began) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        thread::park_timeout(limit.checked_sub(began.elapsed())?);
    }
}
