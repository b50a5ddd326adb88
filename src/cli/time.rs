//! The ways to write a point in time in an option.

use std::time::{Duration, SystemTime};

use chrono::DateTime;

/// As Unix milliseconds, a smaller number is before March 1973. It is more likely to be Unix seconds or a date.
const MIN_UNIX_MILLIS: u64 = 100_000_000_000;

pub(super) fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    parse_time_at(text, SystemTime::now())
}

fn parse_time_at(text: &str, now: SystemTime) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    match text.parse::<u64>() {
        Ok(millis @ (0 | MIN_UNIX_MILLIS..)) => {
            return SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis)).ok_or("the number is too large");
        }
        Ok(_) => {
            return Err("a number means Unix milliseconds, and this one is too small; for Unix seconds add 000, and \
                        for a time ago add a unit, as in 90s");
        }
        Err(_) => {}
    }
    if text.split(|c: char| !c.is_ascii_alphabetic()).any(|unit| unit == "M") {
        return Err("M could mean minutes or months; write min or months");
    }
    if let Ok(ago) = humantime::parse_duration(&text.to_ascii_lowercase()) {
        return Ok(now.checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH));
    }
    let in_utc = ["", "Z", ":00Z", "T00:00:00Z"].map(|rest| format!("{text}{rest}"));
    let time = in_utc.iter().find_map(|text| text.parse::<DateTime<chrono::FixedOffset>>().ok());
    time.map(SystemTime::from).ok_or(
        "expected a time ago such as 1h30m, a date or time in UTC such as 2030-01-31 or 2030-01-31T12:00:00, a time \
         with an offset such as 2030-01-31T12:00:00+01:00, or Unix milliseconds",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2030-01-31T12:00:00Z.
    const NOON: u64 = 1_896_091_200_000;

    fn parse(text: &str) -> Result<u64, &'static str> {
        let now = SystemTime::UNIX_EPOCH + Duration::from_millis(NOON);
        parse_time_at(text, now).map(|time| abreast_record::unix_millis(time) as u64)
    }

    #[test]
    fn each_way_to_write_a_time_is_read() {
        let noon = [
            "2030-01-31T12:00:00",
            "2030-01-31 12:00:00",
            "2030-01-31T12:00",
            "2030-01-31t12:00:00z",
            "2030-01-31T13:00:00+01:00",
            "2030-01-31T06:30:00.000-0530",
            " 1896091200000\r",
        ];
        for text in noon {
            assert_eq!(parse(text), Ok(NOON), "{text}");
        }
        for (text, ago) in
            [("2030-01-31", 43_200_000), ("1h", 3_600_000), ("1H 30MIN", 5_400_000), ("0", NOON), ("999y", NOON)]
        {
            assert_eq!(parse(text), Ok(NOON - ago), "{text}");
        }
    }

    #[test]
    fn a_time_that_could_mean_two_things_is_refused() {
        for text in ["1896091200", "20300131", "90"] {
            assert!(parse(text).unwrap_err().contains("too small"), "{text}");
        }
        assert!(parse("6M").unwrap_err().contains("minutes or months"));
        for text in ["", "yesterday", "01/02/2030", "2030-02-30"] {
            assert!(parse(text).unwrap_err().starts_with("expected"), "{text}");
        }
    }
}
