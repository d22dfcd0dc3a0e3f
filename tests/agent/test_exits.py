from support import script, watch


def test_the_exit_does_not_race_the_monitor_for_work_that_is_left():
    script("""
        from _devcheck.agent import stacks
        class Slow(set):
            def pop(self):
                time.sleep(0.3)  # several ticks of the monitor's
                return super().pop()
        stacks.new_packages = Slow(["torch"])
    """)
    watch("python", "train.py").assert_clean()
