//! The report in Chromium, in a namespace that has no network.

use std::fs;

use anyrdma_netns_tests::*;

use crate::Desk;

const MARKUP: &str =
    "</title></table><script>console.error(1)</script><img src=x onerror=alert(1)>&amp;";
const FORMULA: &str = r#"=HYPERLINK("http://192.0.2.1","x");@SUM(1)"#;

#[test]
fn it_renders_by_itself_and_a_hostile_name_stays_text() {
    let desk = Desk::new(Launcher::new(Setting::Udp));
    let (scenario, page) =
        (desk.directory().join("live-incast.toml"), desk.directory().join("out/report.html"));
    let text = fs::read_to_string(&scenario).unwrap();
    let renamed = |text: &str, old, new| {
        text.replace(&format!("name = \"{old}\""), &format!("name = '{new}'"))
    };
    fs::write(&scenario, renamed(&renamed(&text, "dcqcn", MARKUP), "eqds", FORMULA)).unwrap();
    Process::run(&mut desk.lab("run live-incast.toml --out out")).success();

    let (document, console) = render(&page);
    assert_eq!(console, [""; 0]);
    let as_text = MARKUP.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    assert!(
        document.contains(&format!("<bdi>{as_text}</bdi>"))
            && document.contains(&format!("<bdi>{FORMULA}</bdi>"))
    );
    assert!(!document.contains("<script") && !document.contains("<img"));
    assert!(document.split_once("<body>").unwrap().1.starts_with(r#"<header id="verdict"><h1>"#));
    for (title, count) in [
        ("Completion times", 1),
        ("Slowdowns", 1),
        ("Queue depth", 1),
        ("ECN marks", 1),
        ("Drops", 1),
        ("Resends", 1),
        ("Rate per flow", 3),
        ("Window per flow", 3),
        ("Load per path", 3),
    ] {
        assert_eq!(
            document.matches(&format!("{title}</figcaption><svg")).count(),
            count,
            "{title}"
        );
    }
    let table = fs::read_to_string(desk.directory().join("out/results.csv")).unwrap();
    assert_eq!(
        table.matches("\n\"'=HYPERLINK(\"\"http://192.0.2.1\"\",\"\"x\"\");'@SUM(1)\",").count(),
        5
    );

    // The console would tell of anything that the page tried to fetch.
    let fetching =
        fs::read_to_string(&page).unwrap().replace("<body>", "<body><img src='missing.png'>");
    fs::write(&page, fetching).unwrap();
    assert!(!render(&page).1.is_empty());
}
