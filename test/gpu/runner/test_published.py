from test.gpu.published import main
from test.support import cosmos3


def test_it_reports_on_a_checkpoint(tmp_path):
    assert (
        main([str(cosmos3.checkpoint()), "--size=48x32", "--frames=5", "--steps=3", f"--out={tmp_path}"]) == 0
    )
    report = (tmp_path / "report.md").read_text()
    assert "| 3 |" in report and "**Passed" in report and str(cosmos3.checkpoint().parent) not in report
    assert {each.name for each in tmp_path.glob("*.mp4")} == {"mstar.mp4", "diffusers.mp4"}
