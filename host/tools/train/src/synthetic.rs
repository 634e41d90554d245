//! Generated clicks: each record is a function of its number, so nothing is stored.

use std::ops::Range;

use sateen_model::mix;

use crate::Result;
use crate::examples::Examples;
use crate::source::Source;

/// How many values a field has, and how far one moves the log-odds of a click: user, item,
/// advertiser, site, hour and device.
const FIELDS: [(u64, f64); 6] =
    [(20_000, 1.0), (5000, 1.6), (300, 1.2), (50, 1.2), (24, 0.6), (5, 0.6)];
/// Advertisers suit some sites better than others, which only a factorization machine can learn.
const AFFINITY: f64 = 2.0;
const BASE_LOG_ODDS: f64 = -1.0;
const TEST_ROWS: u64 = 20_000;

pub(crate) struct Clicks {
    rows: Range<u64>,
    next: u64,
}

impl Clicks {
    pub(crate) fn train(rows: u64) -> Self {
        Self { rows: TEST_ROWS..TEST_ROWS.saturating_add(rows), next: TEST_ROWS }
    }

    pub(crate) fn test() -> Self {
        Self { rows: 0..TEST_ROWS, next: 0 }
    }
}

/// A pseudo-random number in `[0, 1)`, which is a hash of both arguments.
fn unit(of: u64, purpose: u64) -> f64 {
    (mix(mix(of).wrapping_add(purpose)) >> 11) as f64 / (1u64 << 53) as f64
}

impl Source for Clicks {
    fn rewind(&mut self) -> Result<()> {
        self.seek(0)
    }

    fn index(&mut self, _: u64) -> Result<u64> {
        Ok(self.rows.end - self.rows.start)
    }

    fn seek(&mut self, entry: u64) -> Result<()> {
        self.next = self.rows.start + entry;
        Ok(())
    }

    fn next(&mut self, into: Option<&mut Examples>) -> Result<bool> {
        let row = self.next;
        if row == self.rows.end {
            return Ok(false);
        }
        self.next += 1;
        let Some(into) = into else { return Ok(true) };
        let hidden = |id: u64, purpose: u64| 2.0 * unit(id, purpose) - 1.0;
        let mut log_odds = BASE_LOG_ODDS;
        let mut ids = [0; FIELDS.len()];
        for (field, (values, weight)) in FIELDS.into_iter().enumerate() {
            // Cubing makes a few values common and most rare, as in real traffic.
            let draw = unit(row, 1 + field as u64);
            ids[field] = (field as u64) << 32 | (draw * draw * draw * values as f64) as u64;
            log_odds += weight * hidden(ids[field], 100);
            into.add_feature(ids[field], 1.0);
        }
        log_odds += AFFINITY * hidden(ids[2], 101) * hidden(ids[3], 101);
        into.end_record(unit(row, 102) < 1.0 / (1.0 + libm::exp(-log_odds)));
        Ok(true)
    }
}
