//! Refuses a page that claims more values than it can have.
//!
//! The decoder allocates for as many as are claimed, and a failed allocation cannot be caught.

use parquet::basic::Encoding;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};

pub(super) struct Pages {
    pub(super) unchecked: Box<dyn PageReader>,
    /// Whether the column can have nulls.
    pub(super) has_levels: bool,
    /// Of the row group.
    pub(super) rows: u64,
}

impl Pages {
    /// `None` if it claims too much, or ends early.
    fn check(&self, page: &Page) -> Option<()> {
        let (bytes, claimed) = (&page.buffer()[..], u64::from(page.num_values()));
        let runs = match (page, page.encoding()) {
            (Page::DictionaryPage { .. }, _) => {
                return (claimed <= 8 * bytes.len() as u64).then_some(());
            }
            (_, Encoding::DELTA_LENGTH_BYTE_ARRAY) => 1,
            // The lengths of the prefixes, and those of the rest.
            (_, Encoding::DELTA_BYTE_ARRAY) => 2,
            _ => return Some(()),
        };
        let levels = match *page {
            Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
                u64::from(def_levels_byte_len) + u64::from(rep_levels_byte_len)
            }
            _ if !self.has_levels => 0,
            Page::DataPage { def_level_encoding: Encoding::RLE, .. } => {
                4 + u64::from(u32::from_le_bytes(*bytes.first_chunk()?))
            }
            _ => claimed.div_ceil(8),
        };
        let mut rest = bytes.get(levels as usize..)?;
        // A page of nulls may have nothing more.
        (0..runs).try_for_each(|_| match rest {
            [] => Some(()),
            _ => pass_deltas(&mut rest, claimed.min(self.rows)),
        })
    }
}

/// Passes over a run of at most `most` numbers, in the encoding `DELTA_BINARY_PACKED`.
fn pass_deltas(rest: &mut &[u8], most: u64) -> Option<()> {
    let [block, groups, count, _first] = [(); 4].map(|()| varint(rest));
    let (groups, count) = (groups?, count.filter(|&count| count <= most)?);
    let (group, mut left) = (block?.checked_div(groups)?, count.saturating_sub(1));
    while left > 0 {
        let _least = varint(rest)?;
        for &bits in rest.split_off(..groups as usize)? {
            if left > 0 {
                rest.split_off(..(group.checked_mul(bits.into())? / 8) as usize)?;
                left = left.saturating_sub(group);
            }
        }
    }
    Some(())
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let last = rest.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let bytes = rest.split_off(..=last)?;
    Some(bytes.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.unchecked.get_next_page()? {
            Some(page) if self.check(&page).is_none() => {
                Err(ParquetError::General("a page is smaller than it claims".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.unchecked.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.unchecked.skip_next_page()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
