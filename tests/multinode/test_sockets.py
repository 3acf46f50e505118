WITH_A_LAN_ADDRESS = """
    ip link set lo up
    ip link add lan type bridge
    ip address add 10.78.0.1/24 dev lan
    ip link set lan up
    ip route add default dev lan
    unset SPARK_LOCAL_IP
    "$@"
"""


def test_a_local_run_listens_on_loopback_but_for_tensorflows_port(run_program, namespaces):
    run_program(
        """
        import ipaddress, psutil
        import orcalike
        from quick_spark import QUICK_SPARK
        from support import *

        X, Y = classified_rows(20)
        spark = orcalike.init(spark_conf=QUICK_SPARK).spark
        estimator(classifier, 2).fit(frame(spark, features=X, label=Y), verbose=0)

        def is_loopback(socket):
            address = ipaddress.ip_address(socket.laddr.ip)
            return (getattr(address, "ipv4_mapped", None) or address).is_loopback

        listening = [s for s in psutil.net_connections() if s.status == psutil.CONN_LISTEN]
        exposed = [psutil.Process(s.pid).cmdline()[0] for s in listening if not is_loopback(s)]
        assert len(listening) > 20
        assert exposed == ["ray::RayTrainWorker"] * 2, exposed
        """,
        wrapper=[*namespaces, "sh", "-ec", WITH_A_LAN_ADDRESS, "sh"],
    )
