//! A request's parameters, which people may have typed into a link.

use std::{collections::HashMap, fmt::Display, num::NonZeroUsize, str::FromStr};

use serde::Serialize;

use super::refusal::Refusal;

pub(super) struct Query(HashMap<String, String>);

/// One page of a longer list.
#[derive(Serialize)]
pub(super) struct Page<T> {
    pub(super) rows: Vec<T>,
    /// On all pages.
    total: usize,
    /// From 1.
    page: usize,
    size: usize,
}

impl<T> Page<T> {
    /// Past the end is the last page, since a list may have shrunk since its link was made.
    pub(super) fn of(all: Vec<T>, page: usize, size: usize) -> Self {
        let total = all.len();
        let page = page.min(total.div_ceil(size)).max(1);
        Self { rows: all.into_iter().skip((page - 1) * size).take(size).collect(), total, page, size }
    }

    pub(super) fn with_rows<U>(self, rows: Vec<U>) -> Page<U> {
        Page { rows, total: self.total, page: self.page, size: self.size }
    }
}

impl Query {
    pub(super) fn parse(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    /// Empty if it is absent.
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    pub(super) fn read<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Refusal> {
        let text = Some(self.text(name)).filter(|text| !text.is_empty());
        text.map(parse).transpose().map_err(|why| Refusal::BadQuery(format!("cannot use this {name}: {why}")))
    }

    pub(super) fn require<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        self.read(name, parse)?.ok_or_else(|| Refusal::BadQuery(format!("the link lacks a {name}")))
    }

    pub(super) fn choice<T: FromStr + strum::VariantNames>(&self, name: &str) -> Result<Option<T>, Refusal> {
        self.read(name, |text| text.parse().map_err(|_| format!("write one of {}", T::VARIANTS.join(", "))))
    }

    pub(super) fn page<T>(&self, all: Vec<T>, size: usize) -> Result<Page<T>, Refusal> {
        let number = |text: &str| text.parse().map_err(|_| "write a number from 1");
        Ok(Page::of(all, self.read("page", number)?.map_or(1, NonZeroUsize::get), size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_past_the_end_is_the_last_and_a_bad_one_is_refused() {
        let rows = |query, count| Query::parse(query).page((0..count).collect(), 2).map(|page| page.rows);
        assert_eq!(rows("", 5), Ok(vec![0, 1]));
        assert_eq!(rows("page=+2+", 5), Ok(vec![2, 3]));
        assert_eq!(rows("page=18446744073709551615", 5), Ok(vec![4]));
        assert_eq!(rows("page=3", 0), Ok(vec![]));
        for bad in ["page=0", "page=-1", "page=two"] {
            assert!(rows(bad, 5).unwrap_err().to_string().contains("a number from 1"));
        }
    }
}
