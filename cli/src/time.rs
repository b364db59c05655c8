//! Times as people write them, and as logs and abuse reports do.

use itertools::Itertools;
use jiff::{
    Span, Timestamp, ToSpan, Zoned,
    civil::{Date, Time, Weekday},
    tz::{Offset, TimeZone},
};
use serde::Serialize;

const EXAMPLES: &str =
    "write one such as '2026-01-31 14:05 UTC', 'yesterday 14:05', 'last tuesday' or '2h ago'";
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// All that a written time may mean: a date is its whole day, and `14:05` that whole minute.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Period {
    pub(crate) start: Timestamp,
    /// The first instant after it.
    pub(crate) end: Timestamp,
}

/// For clap. A time that names no zone is in this machine's.
pub(crate) fn past(text: &str) -> Result<Period, String> {
    parse(text, &Zoned::now())
}

/// Refuses a time that begins after `now`, whose zone is the default.
pub(crate) fn parse(text: &str, now: &Zoned) -> Result<Period, String> {
    let text = text.trim();
    let period = match unix(text).or_else(|| relative(text, now)) {
        Some(period) => period?,
        None => Words::sort(text)?.resolve(now)?,
    };
    if period.start > now.timestamp() {
        return Err(format!("{} is in the future; check the date and the time zone", utc(period.start)));
    }
    Ok(period)
}

/// To the second, in a form that [`parse`] reads.
pub(crate) fn utc(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn unreadable() -> String {
    format!("that is no time that exists or can be read; {EXAMPLES}")
}

fn starting(start: &Zoned, length: Span) -> Result<Period, String> {
    let end = start.checked_add(length).map_err(|_| unreadable())?;
    Ok(Period { start: start.timestamp(), end: end.timestamp() })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Seconds or milliseconds since 1970. A fraction is left out.
fn unix(text: &str) -> Option<Result<Period, String>> {
    let number = text.strip_prefix('@').unwrap_or(text);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if !is_digits(whole) || !is_digits(fraction) || ![10, 13].contains(&whole.len()) {
        return None;
    }
    let start = Timestamp::from_second(whole[..10].parse().ok()?).ok()?;
    Some(starting(&start.to_zoned(TimeZone::UTC), 1.second()))
}

/// `now`, or a span with or without `ago`.
fn relative(text: &str, now: &Zoned) -> Option<Result<Period, String>> {
    let lower = text.to_lowercase();
    // jiff would also read a time of day as a span.
    let span =
        if lower == "now" { Span::new() } else { lower.parse().ok().filter(|_| !text.contains(':'))? };
    if text.split_whitespace().any(|word| word.strip_suffix('M').is_some_and(is_digits)) {
        return Some(Err("M could mean minutes or months; write min or mo".into()));
    }
    if text.starts_with('+') {
        return Some(Err(format!("that is in the future; {EXAMPLES}")));
    }
    let start = now.checked_sub(span.abs()).map_err(|_| unreadable());
    Some(start.and_then(|start| starting(&start, 1.millisecond())))
}

/// The place of the name that `word` spells out or shortens.
fn named(names: &[&str], word: &str) -> Option<i8> {
    let word = word.trim_end_matches('.');
    names.iter().position(|name| word.len() >= 3 && name.starts_with(word)).map(|at| at as i8 + 1)
}

/// A written time, in lower case and sorted by what each word tells.
#[derive(Default)]
struct Words {
    date: Vec<String>,
    weekday: Option<Weekday>,
    is_last: bool,
    clock: Option<String>,
    is_pm: Option<bool>,
    zone: Option<TimeZone>,
    /// Such as `cst`, which is one zone in Chicago and another in Shanghai.
    abbreviation: Option<String>,
}

impl Words {
    fn sort(text: &str) -> Result<Self, String> {
        let mut words = Self::default();
        for word in text.to_lowercase().split(|it: char| it.is_whitespace() || "()[]".contains(it)) {
            words.add(word.trim_matches(','))?;
        }
        Ok(words)
    }

    fn add(&mut self, word: &str) -> Result<(), String> {
        let is_numeric = word.starts_with(|it: char| it.is_ascii_digit());
        match word {
            "" | "at" | "on" | "of" => {}
            "last" => self.is_last = true,
            "am" | "pm" | "a.m." | "p.m." => set(&mut self.is_pm, word.starts_with('p'))?,
            "today" | "yesterday" => self.date.push(word.into()),
            "z" | "ut" | "utc" | "gmt" => set(&mut self.zone, TimeZone::UTC)?,
            _ if is_numeric && (word.contains(':') || word.ends_with("am") || word.ends_with("pm")) => {
                self.add_clock(word)?;
            }
            _ if is_numeric => self.date.extend(word.split(['-', '/', ',']).map(String::from)),
            _ if let Some(day) = named(&WEEKDAYS, word) => {
                set(&mut self.weekday, Weekday::from_monday_one_offset(day).map_err(|_| unreadable())?)?;
            }
            _ if named(&MONTHS, word).is_some() => self.date.push(word.into()),
            _ if let Some(offset) = offset(word) => {
                // As in `+0000 UTC` or `UTC +2`.
                self.zone.take_if(|zone| *zone == TimeZone::UTC);
                set(&mut self.zone, TimeZone::fixed(offset))?;
            }
            _ if word.contains('/') => {
                let zone = TimeZone::get(word);
                let zone = zone.map_err(|_| {
                    format!("the zone {word:?} is not known here; write an offset such as +02:00")
                })?;
                self.zone.get_or_insert(zone);
            }
            _ if (3..=5).contains(&word.len()) && word.ends_with('t') && self.clock.is_some() => {
                set(&mut self.abbreviation, word.into())?;
            }
            _ => return Err(unreadable()),
        }
        Ok(())
    }

    /// A time of day, which may have a date before it and a zone after it with no space between.
    fn add_clock(&mut self, word: &str) -> Result<(), String> {
        let head = word.split(':').next().unwrap_or_default();
        // A web server's log has a colon where ISO 8601 has a T.
        let date = if head.contains('/') { Some(head) } else { head.rsplit_once('t').map(|(date, _)| date) };
        self.date.extend(date.iter().flat_map(|date| date.split(['-', '/'])).map(String::from));
        let rest = date.map_or(Some(word), |date| word.get(date.len() + 1..)).ok_or_else(unreadable)?;
        let end = rest.find(|it: char| !it.is_ascii_digit() && !":.,".contains(it)).unwrap_or(rest.len());
        set(&mut self.clock, rest[..end].into())?;
        self.add(&rest[end..])
    }

    fn resolve(&self, now: &Zoned) -> Result<Period, String> {
        let zone = self.zone.as_ref().unwrap_or(now.time_zone());
        let date = self.date(now.with_time_zone(zone.clone()).date())?;
        if self.weekday.is_some_and(|weekday| weekday != date.weekday()) {
            return Err(format!("{date} is a {}; correct the date or the weekday", date.strftime("%A")));
        }
        let Some(clock) = &self.clock else {
            let day =
                date.to_zoned(zone.clone()).ok().filter(|_| self.is_pm.is_none()).ok_or_else(unreadable)?;
            let next = day.tomorrow().and_then(|it| it.start_of_day()).map_err(|_| unreadable())?;
            return Ok(Period { start: day.timestamp(), end: next.timestamp() });
        };
        let (time, length) = time_of_day(clock, self.is_pm).ok_or_else(unreadable)?;
        let civil = date.to_datetime(time);
        let candidates = zone.to_ambiguous_zoned(civil);
        if candidates.is_ambiguous() {
            return Err(format!("the clocks skipped or repeated {civil}; add its offset, such as +02:00"));
        }
        let start = candidates.unambiguous().map_err(|_| unreadable())?;
        let local = zone.to_offset_info(start.timestamp());
        match self.abbreviation.as_ref().filter(|_| self.zone.is_none()) {
            Some(name) if !name.eq_ignore_ascii_case(local.abbreviation()) => Err(format!(
                "an abbreviation such as {} can stand for several zones; write UTC, an offset such as \
                 +02:00, or a name such as Europe/Berlin",
                name.to_uppercase()
            )),
            _ => starting(&start, length),
        }
    }

    fn date(&self, today: Date) -> Result<Date, String> {
        let parts =
            self.date.iter().flat_map(|word| word.split('.')).filter(|it| !it.is_empty()).collect_vec();
        let is_dotted = self.date.iter().any(|word| word.contains('.'));
        let is_year = |part: &str| part.len() == 4 && is_digits(part);
        let is_month = |part: &str| named(&MONTHS, part).is_some();
        // With no year, as in syslog, it is the last such day.
        let latest = |month, day| {
            let dates = (0..8).filter_map(|back| date(&(today.year() - back).to_string(), month, day));
            dates.into_iter().find(|&it| it <= today)
        };
        let found = match (&parts[..], self.weekday) {
            ([], Some(weekday)) if weekday == today.weekday() && !self.is_last => {
                let name = today.strftime("%A");
                return Err(format!("today is a {name}; write 'today' or 'last {name}'"));
            }
            ([], Some(weekday)) => today.nth_weekday(-1, weekday).ok(),
            _ if self.is_last => None,
            ([], None) => self.clock.is_some().then_some(today),
            (["today"], _) => Some(today),
            (["yesterday"], _) => today.yesterday().ok(),
            (&[all], _) if all.len() == 8 && is_digits(all) => date(&all[..4], &all[4..6], &all[6..]),
            (&[month, day], _) | (&[day, month], _) if is_month(month) => latest(month, day),
            (&[year, month, day], _) if is_year(year) => date(year, month, day),
            (&[month, day, year], _) if is_year(year) && is_month(month) => date(year, month, day),
            (&[day, month, year], _) if is_year(year) && (is_month(month) || is_dotted) => {
                date(year, month, day)
            }
            (&[first, second, year], _) if is_year(year) => {
                match (date(year, second, first), date(year, first, second)) {
                    (Some(one), Some(other)) if one != other => {
                        return Err(format!("that could mean {one} or {other}; write the one that you mean"));
                    }
                    (one, other) => one.or(other),
                }
            }
            _ => None,
        };
        found.ok_or_else(unreadable)
    }
}

/// Refuses to be told one thing in two ways that differ.
fn set<T: PartialEq>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    if slot.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(format!("that names two times or zones; {EXAMPLES}"));
    }
    *slot = Some(value);
    Ok(())
}

fn date(year: &str, month: &str, day: &str) -> Option<Date> {
    let day = ["st", "nd", "rd", "th"].iter().find_map(|ending| day.strip_suffix(ending)).unwrap_or(day);
    Date::new(year.parse().ok()?, named(&MONTHS, month).or(month.parse().ok())?, day.parse().ok()?).ok()
}

/// The time, and the length of its last unit. A fraction of a second is left out.
fn time_of_day(clock: &str, is_pm: Option<bool>) -> Option<(Time, Span)> {
    let whole = clock.split(['.', ',']).next()?;
    let numbers: Vec<i8> = whole.split(':').map(str::parse).try_collect().ok()?;
    let (hour, minute, second, length) = match numbers[..] {
        [hour] if is_pm.is_some() && whole == clock => (hour, 0, 0, 1.hour()),
        [hour, minute] if whole == clock => (hour, minute, 0, 1.minute()),
        [hour, minute, second] => (hour, minute, second, 1.second()),
        _ => return None,
    };
    let hour = match is_pm {
        Some(is_pm) => (1..=12).contains(&hour).then_some(hour % 12 + 12 * i8::from(is_pm))?,
        None => hour,
    };
    Some((Time::new(hour, minute, second, 0).ok()?, length))
}

/// `+02:00`, `-0530` or `utc+2`.
fn offset(word: &str) -> Option<Offset> {
    let signed = word.strip_prefix("utc").or(word.strip_prefix("gmt")).unwrap_or(word);
    let number = signed.strip_prefix(['+', '-'])?;
    let (hours, minutes) = match number.split_once(':') {
        Some(parts) => parts,
        None if number.len() == 4 => number.split_at_checked(2)?,
        None => (number, "0"),
    };
    let [hours, minutes] =
        [hours, minutes].map(|it| it.parse::<u8>().ok().filter(|_| is_digits(it)).map(i32::from));
    let seconds = hours.filter(|&it| it <= 14)? * 3600 + minutes.filter(|&it| it < 60)? * 60;
    Offset::from_seconds(if signed.starts_with('-') { -seconds } else { seconds }).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Friday, two hours ahead of UTC.
    fn now() -> Zoned {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        "2026-07-17T10:00:00Z".parse::<Timestamp>().unwrap().to_zoned(berlin)
    }

    #[track_caller]
    fn read(text: &str) -> (String, i64) {
        let period = parse(text, &now()).unwrap_or_else(|error| panic!("{text}: {error}"));
        (utc(period.start), period.end.duration_since(period.start).as_secs())
    }

    #[test]
    fn any_spelling_gives_the_same_second() {
        for written in [
            "2026-07-14T13:05:09Z",
            " 2026-07-14t13:05:09.123456z\r\n",
            "2026-07-14T15:05:09+02:00",
            "2026-07-14T15:05:09+02:00[Europe/Berlin]",
            "2026-07-14 15:05:09",
            "2026-07-14 15:05:09,123",
            "2026-07-14 13:05:09 +0000 UTC",
            "2026/07/14 07:35:09 -0530",
            "2026-07-14 09:05:09 America/New_York",
            "14.07.2026 16:05:09 UTC+3",
            "14/07/2026 15:05:09",
            "7/14/2026, 3:05:09 PM",
            "Tue, 14 Jul 2026 08:05:09 -0500 (CDT)",
            "Tue Jul 14 15:05:09 CEST 2026",
            "[14/Jul/2026:13:05:09 +0000]",
            "Jul 14 15:05:09",
            "July 14th, 2026 at 1:05:09pm GMT",
            "last Tuesday 15:05:09",
            "1784034309",
            "@1784034309.5",
            "1784034309123",
        ] {
            assert_eq!(read(written), ("2026-07-14T13:05:09Z".into(), 1), "{written}");
        }
    }

    #[test]
    fn a_time_lasts_as_long_as_its_last_unit() {
        for (written, start, seconds) in [
            ("now", "2026-07-17T10:00:00Z", 0),
            ("2 Hours ago", "2026-07-17T08:00:00Z", 0),
            ("1d12h", "2026-07-15T22:00:00Z", 0),
            ("-90m", "2026-07-17T08:30:00Z", 0),
            ("11:30", "2026-07-17T09:30:00Z", 60),
            ("11:30:00", "2026-07-17T09:30:00Z", 1),
            ("yesterday 12am", "2026-07-15T22:00:00Z", 3600),
            ("today", "2026-07-16T22:00:00Z", 86_400),
            ("tuesday UTC", "2026-07-14T00:00:00Z", 86_400),
            ("last friday", "2026-07-09T22:00:00Z", 86_400),
            ("20260714", "2026-07-13T22:00:00Z", 86_400),
            ("5/5/2026", "2026-05-04T22:00:00Z", 86_400),
            ("24 Dec", "2025-12-23T23:00:00Z", 86_400),
            ("2026-03-29", "2026-03-28T23:00:00Z", 23 * 3600),
        ] {
            assert_eq!(read(written), (start.into(), seconds), "{written}");
        }
    }

    #[test]
    fn an_ambiguous_or_wrong_time_gets_a_message() {
        for (written, words) in [
            ("03/04/2026", "2026-04-03 or 2026-03-04"),
            ("2026-07-14 13:05 CST", "several zones"),
            ("2026-07-14 13:05 CET", "several zones"),
            ("2025-10-26 02:30", "skipped or repeated"),
            ("2026-03-29 02:30", "skipped or repeated"),
            ("friday", "'today' or 'last Friday'"),
            ("Mon, 14 Jul 2026", "is a Tuesday"),
            ("1M", "minutes or months"),
            ("13:05 UTC +02:00 +03:00", "two times or zones"),
            ("13:05", "in the future"),
            ("+2h", "in the future"),
            ("11:05 Mars/Olympus", "not known"),
        ] {
            let error = parse(written, &now()).unwrap_err();
            assert!(error.contains(words), "{written}: {error}");
        }
        let wrong = [
            "",
            "7",
            "utc",
            "last",
            "pm",
            "2026-02-30",
            "14/07/26",
            "25:00",
            "13pm",
            "1/2am",
            "9.30am",
            "19999y",
        ];
        for written in wrong.into_iter().chain(["é:é", "1é:0", "11:00 +é00", "9999-12-31", "last 14 Jul"])
        {
            assert!(parse(written, &now()).is_err(), "{written}");
        }
    }
}
