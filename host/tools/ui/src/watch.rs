//! Follows the job of one name, through each of its runs.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::SystemTime;

use sateen_job_folder::JobDir;
use sateen_jobs::JobHandle;
use sateen_journal::JournalReader;
use sateen_model::Error;
use sateen_status::{Event, Recorded};
use serde::Serialize;
use serde_json::Value;

use crate::curves::Curves;

/// Only this many of the newest events are served. `sateen events` has more.
const MAX_EVENTS: usize = 10_000;
/// They are looked for in so much of the journal's end.
const MAX_BYTES: u64 = 16 << 20;
/// So many stay in memory for the pages that poll. A page that opens has them read anew.
const KEPT_EVENTS: usize = 256;

pub(crate) struct Watch {
    dir: JobDir,
    run: RefCell<Rc<Run>>,
}

pub(crate) struct Run {
    pub(crate) handle: JobHandle,
    /// The modification time of the stored job file, which tells one run from the next.
    began: Option<SystemTime>,
    /// The reader is made at the first request, when a remote job's journal has been copied.
    events: RefCell<Option<(JournalReader, VecDeque<Recorded>)>>,
    history: RefCell<(JournalReader, Curves)>,
}

/// An event, with what `sateen events` says of it.
#[derive(Serialize)]
pub(crate) struct Described {
    #[serde(flatten)]
    recorded: Recorded,
    text: String,
    trouble: bool,
}

impl From<Recorded> for Described {
    fn from(recorded: Recorded) -> Self {
        let event = &recorded.event;
        let trouble = event.is_trouble() || matches!(event, Event::JobFailed { .. });
        Self { text: event.to_string(), trouble, recorded }
    }
}

/// Adds the rest of `journal` to `events`, of which it keeps the newest `most`.
fn read_on(journal: &mut JournalReader, events: &mut VecDeque<Recorded>, most: usize) {
    while let Some(recorded) = journal.read() {
        if events.len() == most {
            events.pop_front();
        }
        events.push_back(recorded);
    }
}

fn began(dir: &JobDir) -> Option<SystemTime> {
    dir.job_file().metadata().and_then(|file| file.modified()).ok()
}

impl Watch {
    pub(crate) async fn open(dir: JobDir) -> Result<Self, Error> {
        let run = Run::open(&dir).await?.into();
        Ok(Self { dir, run })
    }

    /// The job's latest run.
    pub(crate) async fn run(&self) -> Result<Rc<Run>, Error> {
        if self.run.borrow().began != began(&self.dir) {
            let next = Run::open(&self.dir).await?;
            self.run.replace(next);
        }
        Ok(self.run.borrow().clone())
    }
}

impl Run {
    async fn open(dir: &JobDir) -> Result<Rc<Self>, Error> {
        let began = began(dir);
        let handle = JobHandle::open(dir.clone()).await?;
        let history = (handle.history(), Curves::default()).into();
        Ok(Rc::new(Self { handle, began, events: None.into(), history }))
    }

    pub(crate) async fn events_after(&self, number: Option<u64>) -> Result<Vec<Described>, Error> {
        self.handle.site.refresh(&|_| false).await?;
        let mut events = self.events.borrow_mut();
        let (journal, kept) = match &mut *events {
            Some(opened) => opened,
            none => none.insert((self.handle.recent_events(MAX_BYTES)?, VecDeque::new())),
        };
        read_on(journal, kept, KEPT_EVENTS);
        let is_new = |it: &&Recorded| Some(it.number) > number;
        let (mut all, mut events) = (VecDeque::new(), &*kept);
        if kept.iter().filter(is_new).count() == KEPT_EVENTS {
            read_on(&mut self.handle.recent_events(MAX_BYTES)?, &mut all, MAX_EVENTS);
            events = &all;
        }
        Ok(events.iter().filter(is_new).cloned().map(Described::from).collect())
    }

    pub(crate) async fn curves(&self, metric: &str) -> Result<Value, Error> {
        self.handle.site.refresh(&|_| false).await?;
        let (journal, curves) = &mut *self.history.borrow_mut();
        while let Some(sample) = journal.read() {
            curves.add(sample);
        }
        Ok(curves.with(metric))
    }
}
