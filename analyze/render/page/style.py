"""The style sheet.

Blue is within the noise and orange beyond it, a pair that every common kind of colour blindness tells
apart. Whatever is beyond it is striped too, so that no meaning rests on hue alone.
"""

STYLE = """
:root {
  color-scheme: light dark;
  --paper: #fff; --ink: #1b1f24; --quiet: #59626d; --rule: #d5dae0; --link: #0b5cad;
  --same: #dde3ea; --low: #b3d3ee; --near: #5b9fd6; --over: #fdc374; --high: #ec7d1c; --gross: #9c3603;
  --stripe: #0005;
}
@media (prefers-color-scheme: dark) {
  :root {
    --paper: #14171b; --ink: #e8ebee; --quiet: #9ea8b3; --rule: #353c44; --link: #7db9f5;
    --same: #323a44; --low: #27507a; --near: #3d86c6; --over: #b4620f; --high: #f09a2e; --gross: #ffe0a3;
    --stripe: #0008;
  }
}
* { box-sizing: border-box; print-color-adjust: exact; }
body { margin: 0; background: var(--paper); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; }
main { max-width: 1180px; margin: auto; padding: 20px 24px; overflow-wrap: anywhere; }
h1 { font-size: 21px; margin: 0 0 8px; }
h2 { font-size: 16px; margin: 20px 0 4px; padding-top: 12px; border-top: 1px solid var(--rule); }
h3 { font-size: 14px; margin: 14px 0 2px; }
p, dl, dd { margin: 3px 0; }
code { font: 13px ui-monospace, monospace; white-space: pre-wrap; }
a[href] { color: var(--link); }
footer { margin-top: 24px; }
.quiet, .facts, .legend { color: var(--quiet); font-size: 13px; }
.place { font-size: 14px; font-weight: normal; margin-left: 8px; }
.badge { padding: 1px 8px; border-radius: 4px; font-size: .85em; font-weight: bold; }
.badge.fault { background: #a83800; color: #fff; }
.badge.clean { background: #0b5cad; color: #fff; }
.badge.inconclusive { background: #f5d152; color: #1b1f24; }
.badge.note { background: var(--same); }
.facts { display: flex; flex-wrap: wrap; gap: 0 18px; }
.facts dt, .facts dd { display: inline; }
.facts dd { margin-left: 5px; color: var(--ink); }
.checks { display: grid; grid-template-columns: 8em 1fr; }
.checks dt { margin: 3px 0; font-weight: bold; }
#findings ol { list-style: none; padding: 0; margin: 0; }
#findings li { margin: 10px 0; }

.scroll { overflow-x: auto; padding: 2px 10px 10px 0; }
.grid {
  table-layout: fixed; border-spacing: 1px; font-size: 10px; line-height: 1;
  width: clamp(100px + var(--columns) * 6px, 100%, 100px + var(--columns) * 64px);
}
.labels { width: 100px; }
.grid th { font-weight: normal; color: var(--quiet); white-space: nowrap; overflow: hidden; padding: 0 6px 0 0; }
.grid thead th { text-align: left; padding: 0 0 3px 2px; border-left: 1px solid var(--rule); }
.grid tr th:first-child { text-align: right; text-overflow: ellipsis; border: 0; padding-right: 6px; }
.grid td { height: clamp(11px, 300px / var(--lanes), 20px); padding: 0; }
.grid td, .swatch { position: relative; box-shadow: inset 0 0 0 .5px var(--rule); scroll-margin: 40vh 20vw; }
.same { background-color: var(--same); }
.low { background-color: var(--low); }
.near { background-color: var(--near); }
.over, .tokens .tie { background-color: var(--over); }
.high, .unsized { background-color: var(--high); }
.gross { background-color: var(--gross); }
.over, .high, .gross, .unsized, .tie {
  background-image: repeating-linear-gradient(135deg, var(--stripe) 0 1px, transparent 1px 5px);
}
.unbounded { background: radial-gradient(var(--quiet) 1px, transparent 1.3px) 0 0 / 4px 4px; }
.nonfinite { background: repeating-linear-gradient(90deg, var(--ink) 0 3px, var(--paper) 3px 4px); }
.grid b, .at-first b, .at-fault b {
  position: absolute; z-index: 1; left: 50%; top: 50%; translate: -50% -50%; pointer-events: none;
  font-size: 9px; color: var(--ink); text-shadow: 0 0 2px var(--paper), 0 0 2px var(--paper);
}
.at-first b, .grid .at-first b {
  z-index: 2; width: 18px; height: 18px; border-radius: 50%; border: 2px solid var(--paper); text-shadow: none;
  background: var(--ink); color: var(--paper); font-size: 11px; line-height: 14px; text-align: center;
}
.grid td:target { outline: 3px solid var(--ink); outline-offset: 3px; z-index: 3; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; list-style: none; padding: 0; margin: 0; }
.swatch { display: inline-block; width: 16px; height: 12px; margin-right: 5px; vertical-align: -1px; }

.tokens { display: flex; flex-wrap: wrap; align-items: end; gap: 4px 2px; list-style: none; padding: 0; margin: 4px 0; }
.tokens li { padding: 1px; min-width: 14px; }
.tokens span { display: flex; align-items: end; height: 24px; border-bottom: 1px solid var(--rule); }
.tokens i { flex: 1; background-color: var(--near); }
.tokens code { padding: 0 2px; white-space: pre; }
.tokens .named { outline: 2px solid var(--ink); border-radius: 2px; }
"""
